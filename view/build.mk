BIOME := npm exec --yes --cache $(CURDIR)/build/npm -- @biomejs/biome@2.6.12

LINTS += lint-view

.PHONY: lint-view

lint-view:
	cd view && $(BIOME) ci --error-on-warnings

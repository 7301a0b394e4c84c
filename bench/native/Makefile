# Builds build/bench/native, from the root of the checkout or the kit. The peers join in where the
# CUDA toolkit is installed; PyTorch's where Python can find torch too.

OUT   := build/bench
CUDA  ?= $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc)))
TORCH ?= $(shell python3 -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.submodule_search_locations[0] if s else "")')
RMM   := $(OUT)/rmm

FLAGS := -std=c++20 -O2 -Iinclude
PARTS := main allocation features
LIBS  := -Lbuild -lgpupool -pthread -Wl,-rpath,'$$ORIGIN/..'

ifneq ($(CUDA),)
FLAGS += -isystem $(CUDA)/include
PARTS += order transfers fit peer_driver peer_cub peer_rmm $(if $(TORCH),peer_torch)
LIBS  += -L$(CUDA)/lib64 -L$(CUDA)/lib64/stubs -lcuda -lcudart -Wl,-rpath,$(CUDA)/lib64
LIBS  += -L$(RMM)/lib64 -lrmm -lrapids_logger -Wl,-rpath,'$$ORIGIN/rmm/lib64'
LIBS  += $(if $(TORCH),-L$(TORCH)/lib -lc10_cuda -lc10 -Xlinker -rpath=$(TORCH)/lib)
endif

$(OUT)/native: $(PARTS:%=$(OUT)/%.o)
	$(CXX) -o $@ $^ $(LIBS)

$(OUT)/peer_rmm.o:   PEER := -isystem $(RMM)/include -isystem $(RMM)/include/rapids
$(OUT)/peer_torch.o: PEER := -isystem $(TORCH)/include

$(OUT)/%.o: bench/native/%.cc $(wildcard bench/native/*.hpp) include/gpupool.h
	@mkdir -p $(@D)
	$(CXX) $(PEER) $(FLAGS) -Wall -Wextra -Werror -c -o $@ $<

$(OUT)/%.o: bench/native/%.cu $(wildcard bench/native/*.hpp) include/gpupool.h
	@mkdir -p $(@D)
	nvcc $(FLAGS) -c -o $@ $<

"""Finds the largest batch at which GPT-2 trains in 12 GiB, under each allocator."""

from subjects import report, start, together

CAP_GIB = 12
LENGTHS = [168, 232, 104, 256, 200, 248]
TOO_LARGE = 128


def main() -> None:
    subjects = start()
    together(subjects, "load_for_batches", 24, LENGTHS)
    for subject in subjects:
        batch = subject.do("largest_batch", CAP_GIB << 30, LENGTHS, TOO_LARGE)
        report(f"Largest GPT-2 batch in {CAP_GIB} GiB", subject.name, "batch", [batch])


if __name__ == "__main__":
    main()

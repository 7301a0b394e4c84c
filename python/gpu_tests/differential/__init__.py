"""Generated programs, played through real PyTorch and CuPy under stock and under gpupool.

program.py says what a program is, generator.py writes one from a seed, the players run it, and
__main__.py compares the outcomes.
"""

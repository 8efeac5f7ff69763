"""Speed and tightness studies. Run each as ``python -m benchmarks.NAME``."""

"""Deploy LLM servers across NVIDIA DGX Sparks, and prove that they work."""

__version__ = "0.1.0"

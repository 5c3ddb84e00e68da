"""LangFlow (arXiv 2604.11748): cross-entropy under a learned Gumbel schedule, and a probability-flow ODE."""

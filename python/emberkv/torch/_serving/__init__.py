"""From a trained module to one that only answers: see docs/serving.md."""

"""Evaluates a model on labeled data: grounding and detection metrics, caption probes and the report."""

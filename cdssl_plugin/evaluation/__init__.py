"""Probes and embedding metrics, computed on features that are extracted once."""

"""The config schema, and the composition of YAML files and overrides into a validated config."""

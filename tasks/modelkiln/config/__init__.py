"""Settings, from modelkiln.toml and the command line, as validated and frozen values."""

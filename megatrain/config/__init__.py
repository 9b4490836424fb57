"""The configuration schema and its loading."""

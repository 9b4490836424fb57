"""Building models: from what `model.path` names to filled shards on an engine."""

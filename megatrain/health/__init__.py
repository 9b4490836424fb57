"""What watches a run: stop requests, loss spikes, stuck ranks and failures."""

"""Users' own models and losses, adapted onto the loop that the built-in stages run in."""

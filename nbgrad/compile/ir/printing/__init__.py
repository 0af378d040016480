"""Text for each level: `expression` spells nodes, and `graph`, `kernel` and `loops` lay them out as programs."""

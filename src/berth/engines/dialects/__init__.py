"""How each engine is asked. What one would ignore is done here, or refused."""

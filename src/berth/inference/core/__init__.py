"""Which cache blocks hold which tokens. Integers only: the executor owns the memory."""

"""Rate, concurrency, budget, drain and usage state, local or in Valkey."""

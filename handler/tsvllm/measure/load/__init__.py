"""Makes requests, sends them, and turns their timings into figures."""

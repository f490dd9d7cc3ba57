"""Sweeps on Ray Tune: `wellcar tune`, and callbacks for people's own Ray code."""

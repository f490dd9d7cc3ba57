"""`wellcar.Trainer`: the same loop, driven by a program that has its own model, loader and optimizer."""

"""Expert routing: how many experts a text uses, how evenly and how steadily, by layer and length."""

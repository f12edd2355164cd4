"""From losses to a rate. Pure functions of numbers, so that they can be scored on recorded runs."""

"""A folder for each analysis, and the tokenised texts that their measures take."""

# The measures that `train`, `study` and `track` can name, in the order of their columns. Each is a folder,
# whose `measure.py` defines `MEASURE`.
MEASURE_NAMES = (
    "redundancy",
    "cooperation",
    "heads",
    "retrieval",
    "routing",
    "first_token",
    "garden_path",
    "minimal_pairs",
    "endings",
    "circuit",
)

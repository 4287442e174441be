"""A folder for each analysis, and the tokenised texts that their measures take."""

"""The designs and claims of published papers, on top of the general studies and analyses."""

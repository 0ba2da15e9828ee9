"""The colour-blind-safe Okabe–Ito palette, shared by the figures and the HTML report."""

BLUE, VERMILION, GREEN = "#0072b2", "#d55e00", "#009e73"
PINK, ORANGE, SKY_BLUE = "#cc79a7", "#e69f00", "#56b4e9"
BLACK, GREY, LIGHT_GREY = "#111111", "#999999", "#cccccc"
# Evenly spaced samples of the viridis colour map, for values from 0 to 1.
VIRIDIS = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725")

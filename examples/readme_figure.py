"""Draws the README's figure, from the result of `headwise patch openai-community/gpt2`.

Usage: python examples/readme_figure.py docs/figures/readme.png
"""

import sys

import matplotlib.pyplot as plt

from headwise.experiments import patch

shares = patch("openai-community/gpt2")["patching"].pivot(index="unit", columns="layer", values="restored")
percent = 100 * shares.to_numpy(float)
reach = abs(percent).max()

figure, axes = plt.subplots(figsize=(8, 3.3), layout="constrained")
image = axes.imshow(percent, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
for (head, layer), share in shares.stack().items():
    if abs(share) >= 0.1:
        colour = "white" if 100 * abs(share) > reach / 2 else "black"
        axes.text(layer, head, f"{share:+.0%}", ha="center", va="center", size=8, color=colour)
axes.set(xlabel="layer", ylabel="attention head", xticks=shares.columns, yticks=shares.index[::2])
bar = figure.colorbar(image, aspect=12, label="share of the choice that it carries (%)")
bar.ax.set_title("for the right name", size=8)
bar.ax.set_xlabel("against it", size=8)
figure.suptitle("“After Anna and Tom cleaned the kitchen, Tom handed the towel to …”", weight="bold", size=11)
axes.set_title("Which of GPT-2's 144 heads make it say “Anna”? The mean of 16 such sentences", size=10)
figure.savefig(sys.argv[1], dpi=110)

"""Finds the labels of a figure that run into each other, or off its edge."""

from itertools import combinations

from matplotlib.backends.backend_agg import FigureCanvasAgg


def _labels(figure):
    for axes in figure.axes:
        yield from (axes.title, axes.xaxis.label, axes.yaxis.label)
        yield from (text for text in axes.texts if text.get_in_layout())
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
            yield from (label for tick in ticks for label in (tick.label1, tick.label2))
    for legend in figure.legends:
        yield from legend.texts


def collisions(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw(renderer)
    boxes = [
        (label.get_text(), label.get_window_extent(renderer))
        for label in _labels(figure)
        if label.get_visible() and label.get_text().strip() and label.get_rotation() % 90 == 0
    ]
    page = figure.bbox.padded(1)
    outside = [(text,) for text, box in boxes if page.count_contains(box.corners()) < 4]
    return outside + [
        (a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.padded(-0.5).overlaps(other)
    ]

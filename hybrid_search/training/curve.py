"""The learning curve image, `curve.png`, of a run directory.

It is drawn with Pillow, because importing Matplotlib and drawing one figure take longer than a
whole CartPole run. `hybrid-search report` makes the figures for publication.
"""

import io
import math
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hybrid_search.storage.metrics_log import MetricsRow

# Sizes and positions are in pixels, from the top left corner.
_IMAGE_WIDTH = 800
_IMAGE_HEIGHT = 460
_PLOT_LEFT = 70
_PLOT_RIGHT = 770
_PLOT_TOP = 66
_PLOT_BOTTOM = 405
_TITLE_Y = 12
_LEGEND_Y = _PLOT_TOP - 20
_LEGEND_LEFT = _PLOT_LEFT + 20.0
_LEGEND_SPACING = 34
_LABEL_MARGIN = 10
_TICK_LABEL_MARGIN = 8
_MARKER_RADIUS = 5
_LINE_WIDTH = 2
_FONT_SIZE = 14
_TITLE_FONT_SIZE = 17

_TEXT_COLOR = "#222222"
_GRID_COLOR = "#e4e4e4"
_FINAL_RETURN_COLOR = "#d55e00"

_MAX_POINTS_PER_SERIES = 1000
_MAX_TICK_INTERVALS = 6
_TICK_MULTIPLES = (1, 2, 5, 10, 20)
_MIN_RELATIVE_RANGE = 1e-9


@dataclass
class _Series:
    """An evenly spaced sample of one metric's `(env_steps, value)` points."""

    label: str
    color: str
    points: list[tuple[int, float]] = field(default_factory=list)
    value_count: int = 0
    stride: int = 1

    def add_point(self, env_steps: int, value: float) -> None:
        if self.value_count % self.stride == 0:
            self.points.append((env_steps, value))
        self.value_count += 1
        if len(self.points) > _MAX_POINTS_PER_SERIES:
            del self.points[1::2]
            self.stride *= 2


class LearningCurve:
    """The returns of a run against its env steps, subsampled so that memory use is bounded."""

    def __init__(self) -> None:
        """Create a curve without points."""
        self._series_by_metric = {
            "train_return": _Series("training episodes", "#bbbbbb"),
            "population_mean": _Series("population mean", "#e69f00"),
            "eval_return": _Series("evaluation", "#0072b2"),
        }

    def add_metrics(self, metrics: MetricsRow) -> None:
        """Add the returns of one iteration."""
        if "untrained_return" in metrics:
            self._series_by_metric["eval_return"].add_point(0, metrics["untrained_return"])
        for name, series in self._series_by_metric.items():
            if name in metrics:
                series.add_point(metrics["env_steps"], metrics[name])

    def render_png(self, title: str, env_steps: int, final_return: float) -> bytes:
        """Draw the curve, with a marker for `final_return` at `env_steps`, as a PNG file."""
        all_series = [series for series in self._series_by_metric.values() if series.points]
        all_series.append(_Series("final return", _FINAL_RETURN_COLOR, [(env_steps, final_return)]))
        returns = [value for series in all_series for _, value in series.points]
        plot = _Plot(_compute_ticks(0, env_steps), _compute_ticks(min(returns), max(returns)))
        plot.draw_axes(title)
        for series in all_series:
            plot.draw_series(series)
        return plot.to_png()


class _Plot:
    """An image of a line plot whose axes span the given ticks."""

    def __init__(self, x_ticks: np.ndarray, y_ticks: np.ndarray) -> None:
        self._x_ticks = x_ticks
        self._y_ticks = y_ticks
        self._image = Image.new("RGB", (_IMAGE_WIDTH, _IMAGE_HEIGHT), "white")
        self._canvas = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(_FONT_SIZE)
        self._legend_x = _LEGEND_LEFT

    def draw_axes(self, title: str) -> None:
        for tick, x in zip(self._x_ticks, self._to_pixel_x(self._x_ticks), strict=True):
            self._canvas.line((x, _PLOT_TOP, x, _PLOT_BOTTOM), _GRID_COLOR)
            self._draw_text(x, _PLOT_BOTTOM + _TICK_LABEL_MARGIN, _format_tick(tick), anchor="mt")
        for tick, y in zip(self._y_ticks, self._to_pixel_y(self._y_ticks), strict=True):
            self._canvas.line((_PLOT_LEFT, y, _PLOT_RIGHT, y), _GRID_COLOR)
            self._draw_text(_PLOT_LEFT - _TICK_LABEL_MARGIN, y, _format_tick(tick), anchor="rm")
        title_font = ImageFont.load_default(_TITLE_FONT_SIZE)
        self._canvas.text((_PLOT_LEFT, _TITLE_Y), title, _TEXT_COLOR, title_font)
        self._draw_text(_PLOT_LEFT - _TICK_LABEL_MARGIN, _LEGEND_Y, "return", anchor="rm")
        center_x = (_PLOT_LEFT + _PLOT_RIGHT) / 2
        self._draw_text(center_x, _IMAGE_HEIGHT - _LABEL_MARGIN, "env steps", anchor="ms")

    def draw_series(self, series: _Series) -> None:
        """Draw a series and its legend entry."""
        env_steps, returns = np.array(series.points).T
        pixels = list(zip(self._to_pixel_x(env_steps), self._to_pixel_y(returns), strict=True))
        if len(pixels) == 1:
            self._canvas.circle(pixels[0], _MARKER_RADIUS, series.color)
        else:
            self._canvas.line(pixels, series.color, _LINE_WIDTH)
        self._canvas.circle((self._legend_x, _LEGEND_Y), _MARKER_RADIUS, series.color)
        self._draw_text(self._legend_x + _LABEL_MARGIN, _LEGEND_Y, series.label, anchor="lm")
        self._legend_x += self._font.getlength(series.label) + _LEGEND_SPACING

    def to_png(self) -> bytes:
        buffer = io.BytesIO()
        self._image.save(buffer, "png", compress_level=1)
        return buffer.getvalue()

    def _draw_text(self, x: float, y: float, text: str, *, anchor: str) -> None:
        self._canvas.text((x, y), text, _TEXT_COLOR, self._font, anchor)

    def _to_pixel_x(self, values: np.ndarray) -> list[float]:
        return np.interp(values, self._x_ticks[[0, -1]], (_PLOT_LEFT, _PLOT_RIGHT)).tolist()

    def _to_pixel_y(self, values: np.ndarray) -> list[float]:
        return np.interp(values, self._y_ticks[[0, -1]], (_PLOT_BOTTOM, _PLOT_TOP)).tolist()


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return evenly spaced round numbers that cover the range from `low` to `high`."""
    if high - low <= _MIN_RELATIVE_RANGE * abs(high):
        low -= max(1, abs(low) / 10)
        high += max(1, abs(high) / 10)
    span = high - low
    decade = 10.0 ** math.floor(math.log10(span / _MAX_TICK_INTERVALS))
    candidate_steps = [decade * multiple for multiple in _TICK_MULTIPLES]
    step = next(step for step in candidate_steps if step * _MAX_TICK_INTERVALS >= span)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step


def _format_tick(tick: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(tick) >= unit:
            return f"{tick / unit:g}{suffix}"
    return f"{tick:g}"

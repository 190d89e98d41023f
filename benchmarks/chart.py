"""An SVG chart of the CPU cost per request or token, with one panel of bars for each workload."""

from xml.etree.ElementTree import Element, SubElement, tostring

from benchmarks.report import ComparisonRow

_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _LINE_HEIGHT, _MARGIN = 420, 100, 240, 20, 20
_ANVIL_COLOR, _PEER_COLOR, _TEXT_COLOR, _MUTED_COLOR = "#c2410c", "#94a3b8", "#0f172a", "#475569"
_CAPTION = (
    "Lower is better. A pointed bar exceeds the scale. * Passes through, and does not translate."
)


def render_chart(rows: list[ComparisonRow], gateways: list[str]) -> str:
    panels = [row for row in rows if row.figure == "cpu_us" and row.medians]
    panel_height = _LINE_HEIGHT * (len(gateways) + 2)
    width = 2 * (_PANEL_WIDTH + _MARGIN)
    height = (len(panels) + 1) // 2 * panel_height + 2 * _MARGIN
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "13", "role": "img"}
    _add_element(svg, "title", "Gateway CPU for each unit of work")
    _add_element(svg, "rect", width=width, height=height, fill="white")
    for index, row in enumerate(panels):
        x, y = _MARGIN + index % 2 * _PANEL_WIDTH, _MARGIN + index // 2 * panel_height
        _draw_panel(_add_element(svg, "g", transform=f"translate({x} {y})"), row, gateways)
    _add_element(svg, "text", _CAPTION, x=_MARGIN, y=height - _MARGIN, fill=_MUTED_COLOR)
    return tostring(svg, encoding="unicode") + "\n"


def _draw_panel(panel: Element, row: ComparisonRow, gateways: list[str]) -> None:
    _add_element(panel, "text", row.title, y=12, fill=_TEXT_COLOR, font_weight=600)
    # An outlier is clipped, because on its scale the other bars would be indistinguishable.
    *others, max_value = sorted(row.medians.values())
    scale = others[-1] * 1.25 if others and max_value > 4 * others[-1] else max_value
    for line, name in enumerate((name for name in gateways if name in row.medians), 1):
        y, value = line * _LINE_HEIGHT + 2, row.medians[name]
        length = round(max(_BAR_WIDTH * min(value / scale, 1), 1), 1)
        end = "l8 7l-8 7" if value > scale else "v14"
        fill = _ANVIL_COLOR if name == "anvil" else _PEER_COLOR
        _add_element(panel, "text", name, y=y + 12, fill=_MUTED_COLOR)
        outline = f"M{_LABEL_WIDTH} {y}h{length}{end}H{_LABEL_WIDTH}z"
        _add_element(panel, "path", d=outline, fill=fill)
        value_x = _LABEL_WIDTH + length + 12
        _add_element(panel, "text", row.format_median(name), x=value_x, y=y + 12, fill=_TEXT_COLOR)


def _add_element(
    parent: Element, tag: str, text: str | None = None, **attributes: object
) -> Element:
    svg_attributes = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, svg_attributes)
    element.text = text
    return element

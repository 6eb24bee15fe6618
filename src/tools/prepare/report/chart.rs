//! Line charts as inline SVG.

use super::Unit;

const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 250.0;
/// The edges of the plot, inside the labels.
const LEFT: f64 = 68.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// About how many steps an axis has.
const STEPS: f64 = 5.0;
/// Told apart with any kind of colour vision.
const COLOURS: [&str; 6] = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

pub(super) fn colour(line: usize) -> &'static str {
    COLOURS[line % COLOURS.len()]
}

/// Each line is a list of finite `[x, y]`. `x_name` is not escaped.
pub(super) fn draw(x_name: &str, units: [Unit; 2], lines: &[Vec<[f64; 2]>]) -> String {
    let [x, y] = [0, 1].map(|side| Axis::over(lines.iter().flatten().map(|point| point[side]), units[side]));
    let (across, up) = (|value| x.place(value, LEFT, RIGHT), |value| y.place(value, BOTTOM, TOP));
    let mut svg = format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">"#);
    for (value, label) in y.ticks() {
        let (at, end) = (up(value), LEFT - 8.0);
        svg += &format!(r#"<path class="grid" d="M{LEFT} {at:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text x="{end}" y="{at:.1}" dy="4" text-anchor="end">{label}</text>"#);
    }
    let below = |at: f64, by: f64, label: &str| {
        format!(r#"<text x="{at:.1}" y="{}" text-anchor="middle">{label}</text>"#, BOTTOM + by)
    };
    svg.extend(x.ticks().map(|(value, label)| below(across(value), 18.0, &label)));
    svg += &below((LEFT + RIGHT) / 2.0, 36.0, x_name);
    for (index, line) in lines.iter().enumerate() {
        let colour = colour(index);
        let points: Vec<_> = line.iter().map(|&[x, y]| format!("{:.1},{:.1}", across(x), up(y))).collect();
        svg += &format!(r#"<polyline stroke="{colour}" points="{}"/>"#, points.join(" "));
        for &[x, y] in line {
            let tip = format!("{x_name} {}: {}", units[0].show(x), units[1].show(y));
            let (x, y) = (across(x), up(y));
            svg += &format!(r#"<circle fill="{colour}" cx="{x:.1}" cy="{y:.1}" r="3"><title>{tip}</title></circle>"#);
        }
    }
    svg + "</svg>"
}

/// A range that starts and ends on a round number.
struct Axis {
    unit: Unit,
    step: f64,
    /// In steps.
    first: i64,
    last: i64,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64> + Clone, unit: Unit) -> Self {
        let (least, most) = (values.clone().reduce(f64::min).unwrap_or(0.0), values.fold(0.0, f64::max));
        // From 0, so that small differences look small, except for shares that are read by their distance from 1.
        let (low, high) = if unit == Unit::Share && least > 0.8 { (least.min(0.999), 1.0) } else { (0.0, most) };
        let rough = ((high - low) / STEPS).max(if unit == Unit::Count { 1.0 } else { 1e-5 });
        let power = 10_f64.powf(rough.log10().floor());
        let step = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= rough).unwrap_or(10.0);
        // The slack keeps a value that lies on a step from adding another.
        let (first, last) = ((low / step + 1e-6).floor() as i64, (high / step - 1e-6).ceil() as i64);
        Self { unit, step, first, last: last.max(first + 1) }
    }

    fn place(&self, value: f64, start: f64, end: f64) -> f64 {
        start + (end - start) * (value / self.step - self.first as f64) / (self.last - self.first) as f64
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let (scale, suffix) = if self.unit == Unit::Share { (100.0, "%") } else { (1.0, "") };
        let decimals = (-(self.step * scale).log10() - 1e-6).ceil().max(0.0) as usize;
        let values = (self.first..=self.last).map(|index| index as f64 * self.step);
        values.map(move |value| (value, format!("{:.decimals$}{suffix}", value * scale)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_covers_its_values_in_round_steps() {
        let cases: [(&[f64], Unit, &str); 6] = [
            (&[0.31, 0.49], Unit::Share, "0% 10% 20% 30% 40% 50%"),
            (&[0.9982, 0.9995], Unit::Share, "99.80% 99.85% 99.90% 99.95% 100.00%"),
            (&[0.0, 79.0], Unit::Count, "0 20 40 60 80"),
            (&[0.0], Unit::Count, "0 1"),
            (&[0.003, 0.21], Unit::Nats, "0.00 0.05 0.10 0.15 0.20 0.25"),
            (&[], Unit::Nats, "0.00000 0.00001"),
        ];
        for (values, unit, expected) in cases {
            let labels: Vec<_> = Axis::over(values.iter().copied(), unit).ticks().map(|(_, label)| label).collect();
            assert_eq!(labels.join(" "), expected);
        }
    }
}

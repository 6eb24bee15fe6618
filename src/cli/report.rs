//! What `prepare` found, as tables.

use super::{Outcome, output};
use crate::tools::prepare::report::{Curve, CurvePoint, Report, Unit};

pub(super) fn print(report: &Report) -> Outcome {
    output::print(&tables(report))
}

fn tables(report: &Report) -> String {
    let columns = report.columns();
    let mut rows = vec![row("layer", columns.iter().map(|column| column.name.into()))];
    rows.extend((0..report.layers.len()).map(|layer| row(layer, columns.iter().map(|column| column.cell(layer)))));
    rows.push(row("mean", columns.iter().map(|column| column.unit.show(column.mean()))));
    let mut text = aligned(&rows);
    for Curve { hot_ratio, points } in &report.curves {
        text += &format!("\nwith {} hot:\n", output::percent(*hot_ratio));
        text += &curve(points);
    }
    text
}

pub(super) fn curve(points: &[CurvePoint]) -> String {
    aligned(&[
        row("--fetch", points.iter().map(|point| format!("{:.2}", point.fetch))),
        row("KL", points.iter().map(|point| Unit::Nats.show(point.kl))),
    ])
}

fn row(label: impl ToString, cells: impl Iterator<Item = String>) -> Vec<String> {
    [label.to_string()].into_iter().chain(cells).collect()
}

/// The rows are equally long.
fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().enumerate().map(|(at, cell)| format!("{cell:>0$}", width(at))).collect();
        cells.join("  ") + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::prepare::report::LayerReport;

    #[test]
    fn measured_figures_are_set_in_columns() {
        let layer = |skew, recall| LayerReport { skew, sparsity: 0.9, recall, ..LayerReport::default() };
        let points = vec![CurvePoint { fetch: 0.4, kl: 0.125 }, CurvePoint { fetch: 0.8, kl: 0.01 }];
        let (layers, curves) =
            (vec![layer(0.3, Some(0.9951)), layer(0.5, None)], vec![Curve { hot_ratio: 0.5, points }]);
        let expected = "\
layer   skew  sparsity  recall
    0  30.0%     90.0%  99.51%
    1  50.0%     90.0%       -
 mean  40.0%     90.0%  99.51%

with 50.0% hot:
--fetch    0.40    0.80
     KL  0.1250  0.0100
";
        assert_eq!(tables(&Report { layers, curves, ..Report::default() }), expected);
    }
}

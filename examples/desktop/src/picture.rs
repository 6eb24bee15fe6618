//! Draws where the neurons lie, how many of them the latest token ran, and what each lane carried.

use eframe::egui::{Align2, Color32, FontId, Rect, Sense, Ui, vec2};
use emberline::{Activity, LayerActivity, Plan};

const HOT: Color32 = Color32::from_rgb(255, 138, 48);
const COLD: Color32 = Color32::from_rgb(84, 168, 255);
/// The brightness of neurons that did not run.
const IDLE: f32 = 0.22;
/// In points.
const LABEL_WIDTH: f32 = 44.0;
const LANE_HEIGHT: f32 = 18.0;
const MIB: f64 = (1 << 20) as f64;

pub fn show(ui: &mut Ui, plan: &Plan, activity: &Activity) {
    ui.heading(&plan.device);
    let (vram, ram) = (plan.vram_bytes as f64 / MIB, plan.host_bytes as f64 / MIB);
    ui.label(format!("{vram:.0} MiB in VRAM, {ram:.0} MiB in RAM; selector: {}", plan.selector));
    plan.notes.iter().for_each(|note| drop(ui.weak(note)));
    ui.separator();
    if activity.layers.is_empty() {
        ui.weak("The neurons show here once the model writes.");
        return;
    }

    ui.horizontal(|ui| {
        ui.strong("Neurons by layer");
        ui.colored_label(HOT, "hot");
        ui.colored_label(COLD, "cold");
        ui.weak("bright: ran");
    });
    let for_lanes = (activity.lane_bytes_per_token.len() + 3) as f32 * LANE_HEIGHT;
    let rows = rows(ui, activity.layers.len(), (ui.available_height() - for_lanes) / activity.layers.len() as f32);
    for ((index, layer), row) in activity.layers.iter().enumerate().zip(rows) {
        // Thin rows have room for only some of their numbers.
        if index.is_multiple_of((12.0 / row.height()).ceil() as usize) {
            label(ui, row, &index.to_string());
        }
        draw_layer(ui, row, layer);
    }

    ui.separator();
    ui.strong("Cold bytes a token, by lane");
    let total: f64 = activity.lane_bytes_per_token.iter().map(|lane| lane.1).sum();
    let lanes = &activity.lane_bytes_per_token;
    for (&(name, bytes), row) in lanes.iter().zip(self::rows(ui, lanes.len(), LANE_HEIGHT)) {
        label(ui, row, name);
        bar(ui, row, (0.0, 1.0), bytes / total.max(1.0), COLD.gamma_multiply(0.6));
        let amount = format!("{:.1} MiB", bytes / MIB);
        let place = row.right_center() - vec2(4.0, 0.0);
        ui.painter().text(place, Align2::RIGHT_CENTER, amount, FontId::proportional(11.0), Color32::WHITE);
    }
}

fn draw_layer(ui: &Ui, row: Rect, layer: &LayerActivity) {
    let (hot, cold) = (layer.hot as f64, layer.cold as f64);
    let border = (hot / (hot + cold).max(1.0)) as f32;
    bar(ui, row, (0.0, border), layer.hot_ran / hot.max(1.0), HOT);
    bar(ui, row, (border, 1.0), layer.cold_ran / cold.max(1.0), COLD);
}

/// Takes room for `count` bars, with their labels to the left.
fn rows(ui: &mut Ui, count: usize, height: f32) -> Vec<Rect> {
    let height = height.clamp(2.0, 22.0);
    let (all, _) = ui.allocate_exact_size(vec2(ui.available_width(), height * count as f32), Sense::hover());
    let size = vec2(all.width() - LABEL_WIDTH, height * 0.85);
    (0..count).map(|index| Rect::from_min_size(all.min + vec2(LABEL_WIDTH, height * index as f32), size)).collect()
}

fn label(ui: &Ui, row: Rect, text: &str) {
    let place = row.left_center() - vec2(6.0, 0.0);
    ui.painter().text(place, Align2::RIGHT_CENTER, text, FontId::proportional(11.0), ui.visuals().text_color());
}

/// Fills a span of `row`, given in shares of its width, and the first `lit` of that span brightly.
fn bar(ui: &Ui, row: Rect, (start, end): (f32, f32), lit: f64, colour: Color32) {
    let part = |to: f32| Rect::from_min_max(row.lerp_inside(vec2(start, 0.0)), row.lerp_inside(vec2(to, 1.0)));
    ui.painter().rect_filled(part(end), 0.0, colour.gamma_multiply(IDLE));
    ui.painter().rect_filled(part(start + (end - start) * lit.min(1.0) as f32), 0.0, colour);
}

//! Which model to load, and how.

use eframe::egui::{DragValue, Slider, TextEdit, Ui};
use emberline::{Model, ModelBuilder};

pub struct Picker {
    name: String,
    device: String,
    limits_vram: bool,
    vram_gib: f64,
    forces_hot_ratio: bool,
    hot_ratio: f64,
}

impl Picker {
    pub fn new(name: Option<String>) -> Self {
        let name = name.unwrap_or_else(|| "smollm2-360m".into());
        Self { name, device: "auto".into(), limits_vram: false, vram_gib: 4.0, forces_hot_ratio: false, hot_ratio: 0.4 }
    }

    pub fn show(&mut self, ui: &mut Ui) {
        ui.add(TextEdit::singleline(&mut self.name).hint_text("A file, org/repo or a short name").desired_width(260.0));
        ui.menu_button("Models", |ui| {
            for (name, _) in emberline::catalogue() {
                if ui.button(name).clicked() {
                    self.name = name.into();
                }
            }
        });
        ui.label("Device");
        ui.add(TextEdit::singleline(&mut self.device).desired_width(70.0));
        ui.checkbox(&mut self.limits_vram, "VRAM");
        ui.add_enabled(
            self.limits_vram,
            DragValue::new(&mut self.vram_gib).range(0.1..=256.0).speed(0.1).suffix(" GiB"),
        );
        ui.checkbox(&mut self.forces_hot_ratio, "Hot share");
        ui.add_enabled(self.forces_hot_ratio, Slider::new(&mut self.hot_ratio, 0.0..=1.0));
    }

    pub fn builder(&self) -> ModelBuilder {
        let mut builder = Model::builder(self.name.trim()).device(self.device.trim());
        if self.limits_vram {
            builder = builder.vram_budget((self.vram_gib * f64::from(1 << 30)) as u64);
        }
        if self.forces_hot_ratio {
            builder = builder.hot_ratio(self.hot_ratio);
        }
        builder
    }
}

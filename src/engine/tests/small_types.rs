//! Models in the IQ1, IQ2, IQ3 and Q2_0 formats. Each format's own kernels are checked in `gpu::check`.

use super::disk::with_ram;
use super::*;

fn wide(model: RandomModel, format: Format, down_format: Format) -> RandomModel {
    let formats = RandomModel { format, down_format: Some(down_format), output_format: None, ..model };
    RandomModel { width: 256, neurons: 512, layers: 1, head_size: 64, ..formats }
}

fn in_every_lane(hot_ratio: f64) -> Options {
    Options { hot_ratio: Some(hot_ratio), exact: true, lanes: Some(Lane::ALL.into()), ..Options::default() }
}

#[test]
fn dense_models_match_the_reference_in_every_lane() {
    // The `down` of Q2_0 is cut into odd numbers of blocks.
    for (format, down_format) in [(Format::IQ3_S, Format::IQ2_XS), (Format::IQ1_S, Format::Q2_0)] {
        let weights = open(&RandomModel { neurons: 2304, ..wide(RandomModel::default(), format, down_format) });
        let expected = reference::logits(&weights, &tokens(), None);
        check(&mut load(cpu(), &weights, &in_every_lane(0.3)), &expected, QUANTISED_ERROR);
        let Some(hardware) = gpu() else { continue };
        let mut evaluator = load(hardware, &weights, &in_every_lane(0.3));
        check(&mut evaluator, &expected, QUANTISED_ERROR);
        assert_eq!(evaluator.take_traffic().lane_bytes_per_token.map(|bytes| bytes > 0.0), [true; 3], "{format}");
    }
}

#[test]
fn neurons_and_experts_match_the_reference_from_ram_and_from_disk() {
    let neurons = RandomModel { neurons: 4096, ..wide(RandomModel::powerinfer(), Format::IQ2_S, Format::IQ2_S) };
    // Rounding must not tip the router's choice.
    let is_firm =
        |weights: &Weights| reference::run(weights, &tokens(), None, |_| ()).margins.iter().all(|&it| it > 0.01);
    let mixture = |seed| open(&RandomModel { seed, ..wide(RandomModel::moe(), Format::IQ3_XXS, Format::IQ1_M) });
    for weights in [open(&neurons), (0..).map(mixture).find(is_firm).unwrap()] {
        let expected = reference::logits(&weights, &tokens(), None);
        for mut hardware in [cpu()].into_iter().chain(gpu()) {
            for options in [in_every_lane(0.3), with_ram(&weights, &hardware, 0.3, in_every_lane(0.3))] {
                let mut evaluator = load(hardware, &weights, &options);
                check(&mut evaluator, &expected, QUANTISED_ERROR);
                hardware = evaluator.into_hardware();
            }
        }
    }
}

//! GPUs that drop work, lack a resizable BAR, or are slow.

use super::*;
use crate::plan::{MultiplyAdds, Pace};

fn counting_gpu() -> Option<Hardware> {
    let adapter = testing::adapter()?;
    let tuning = Tuning { counts_commands: true, ..Gpu::open(&adapter).unwrap().tuning };
    let mut hardware = with_gpu(Gpu::open_with(&adapter, tuning).unwrap());
    // As on Metal, the host hears from the GPU only through mapped buffers.
    hardware.machine.rates.as_mut().unwrap().direct.as_mut().unwrap().posts_early = false;
    Some(hardware)
}

#[track_caller]
fn assert_is_skipped_work(error: Option<Error>) {
    assert!(
        matches!(&error, Some(Error::Device(message)) if message.contains("skipped some of its work")),
        "{error:?}"
    );
}

#[test]
fn whichever_submission_of_a_pass_is_dropped_that_pass_fails() {
    let Some(mut hardware) = counting_gpu() else { return };
    let (sparse, moe) = (open(&RandomModel::powerinfer()), open(&RandomModel::moe()));
    let cases: [(_, _, &[Lane]); 3] =
        [(&sparse, 1.0, &[Lane::Direct]), (&sparse, 0.5, &Lane::ALL), (&moe, 0.3, &[Lane::Staged])];
    for (weights, hot_ratio, lanes) in cases {
        let options =
            Options { hot_ratio: Some(hot_ratio), lanes: Some(lanes.into()), context: Some(32), ..Options::default() };
        for length in [1, 8] {
            for dropped in 0.. {
                let mut evaluator = load(hardware, weights, &options);
                // This leaves plausible results in every buffer.
                evaluator.feed(&[5]).unwrap();
                evaluator.runner().gpu().unwrap().drop_submission(dropped);
                let error = evaluator.feed(&tokens()[..length]).err();
                let was_dropped = evaluator.runner().gpu().unwrap().has_dropped_submission();
                hardware = evaluator.into_hardware();
                own_gpu(&mut hardware).revive();
                if !was_dropped {
                    assert!(error.is_none() && dropped >= 2, "{error:?} after {dropped} submissions");
                    break;
                }
                assert_is_skipped_work(error);
            }
        }
    }
}

#[test]
fn a_dropped_upload_fails_the_load() {
    let weights = open(&RandomModel::default());
    let Some(hardware) = counting_gpu() else { return };
    hardware.gpu.as_ref().unwrap().drop_submission(0);
    assert_is_skipped_work(Engine::load_on(hardware, weights, &Options::default(), &|_, _| Ok(())).err());

    let gpu = counting_gpu().unwrap().gpu.unwrap();
    let buffer = gpu.allocate(16).unwrap();
    gpu.drop_submission(0);
    assert_is_skipped_work(gpu.write(&buffer.binding(), &[1; 16]).err());
}

#[test]
fn upload_buffers_in_ram_give_the_same_results() {
    let [(weights, expected), _] = float_models();
    let Some(mut hardware) = gpu() else { return };
    own_gpu(&mut hardware).upload_from_ram();
    let options = Options { hot_ratio: Some(0.5), lanes: Some(vec![Lane::Staged]), ..Options::default() };
    check(&mut load(hardware, &weights, &options), &expected, FLOAT_ERROR);
}

#[test]
fn a_very_slow_gpu_runs_a_token_and_a_layer_at_a_time_with_the_same_results() {
    let [(weights, expected), _] = float_models();
    let Some(mut hardware) = gpu() else { return };
    let rates = hardware.machine.rates.as_mut().unwrap();
    (rates.vram, rates.multiply_adds) = (1e3, Some(MultiplyAdds { gpu: 1e3, cpu: 1e3 }));
    let mut evaluator = load(hardware, &weights, &Options::default());
    assert!(matches!(evaluator.runner().plan().pace, Pace { chunk: 1, decoded_layers: 1, .. }));
    check(&mut evaluator, &expected, FLOAT_ERROR);
}

#[test]
fn the_start_up_test_covers_every_format_of_the_model() {
    use crate::gpu::check::KernelTest::{Attention, Neurons, Products, Subnormals};
    let formats =
        RandomModel { down_format: Some(Format::Q5_0), output_format: Some(Format::F16), ..Default::default() };
    let of = |model: RandomModel| crate::runner::kernel_tests(&open(&model));
    let mut expected = vec![Attention];
    expected
        .extend([Format::F16, Format::Q8_0, Format::Q5_0].into_iter().flat_map(|it| [Subnormals(it), Products(it)]));
    assert_eq!(of(formats.clone()), expected);
    assert!(of(RandomModel { experts: Some((4, 2)), ..formats.clone() }).contains(&Subnormals(Format::Q5_0)));
    let sparse = of(RandomModel { powerinfer: true, ..formats });
    assert!(sparse.contains(&Neurons(Format::Q5_0)) && !sparse.contains(&Neurons(Format::F16)));
}

#[test]
fn an_integrated_gpu_gives_way_to_a_faster_cpu_and_a_note_says_so() {
    let (weights, options) = (open(&RandomModel::default()), Options::default());
    for (gpu_rate, on_cpu) in [(1e9, true), (1e13, false)] {
        let Some(mut hardware) = gpu() else { return };
        hardware.machine.gpu.as_mut().unwrap().unified = true;
        let rates = hardware.machine.rates.as_mut().unwrap();
        (rates.vram, rates.multiply_adds) = (gpu_rate, Some(MultiplyAdds { gpu: gpu_rate, cpu: 1e11 }));
        let evaluator = load(hardware.or_faster_cpu(&weights, &options).unwrap(), &weights, &options);
        let summary = evaluator.summary();
        assert_eq!(summary.device.starts_with("CPU"), on_cpu);
        assert_eq!(summary.notes.iter().any(|note| note.contains("measured to be faster")), on_cpu);
    }
}

//! Models that RAM does not hold.

use super::experts::firm_mixture;
use super::*;
use crate::plan::plan;

/// Gives the options a RAM budget: the least that would do, and that `share` of the way to one that holds everything.
pub(super) fn with_ram(weights: &Weights, hardware: &Hardware, share: f64, options: Options) -> Options {
    let with = |bytes| Options { ram_budget: Some(bytes), ..options.clone() };
    let Err(Error::Budget { memory: "RAM", needed, .. }) = plan(weights, &hardware.machine, &with(0)) else {
        panic!("no RAM is too little");
    };
    let all = plan(weights, &hardware.machine, &options).unwrap().summary.host_bytes;
    let options = with(needed + (share * (all - needed) as f64) as u64);
    let summary = plan(weights, &hardware.machine, &options).unwrap().summary;
    assert!(summary.disk_bytes > 0 && Some(summary.host_bytes) <= options.ram_budget, "{summary:?}");
    options
}

fn partly_hot() -> Options {
    Options { hot_ratio: Some(0.3), lanes: Some(Lane::ALL.into()), ..Options::default() }
}

#[test]
fn neurons_and_experts_from_disk_match_the_reference_under_any_budget() {
    let [_, sparse] = float_models();
    for (weights, expected) in [sparse, firm_mixture()] {
        for mut hardware in [cpu()].into_iter().chain(gpu()) {
            let mut read = Vec::new();
            for share in [0.0, 0.5, 0.9] {
                let options = with_ram(&weights, &hardware, share, partly_hot());
                let mut evaluator = load(hardware, &weights, &options);
                (0..2).for_each(|_| check(&mut evaluator, &expected, FLOAT_ERROR));
                read.push(evaluator.take_traffic().disk.unwrap().bytes_per_token);
                hardware = evaluator.into_hardware();
            }
            assert!(read[0] > read[1] && read[1] >= read[2], "{read:?}");
        }
    }
}

#[test]
fn where_ram_is_a_little_short_most_layers_keep_the_direct_lane() {
    let weights = open(&floats(RandomModel { layers: 8, ..RandomModel::moe() }));
    let options = Options { hot_ratio: Some(0.0), lanes: Some(vec![Lane::Direct]), ..Options::default() };
    let Some(hardware) = gpu() else { return };
    let short = with_ram(&weights, &hardware, 0.97, options.clone());
    let mut evaluator = load(hardware, &weights, &short);
    let lanes: Vec<_> = evaluator.runner().plan().layout.moe_layers().map(|moe| moe.lane).collect();
    assert_eq!((&lanes[..5], lanes[7]), (&[Lane::Direct; 5][..], Lane::Staged));
    let actual = run(&mut evaluator);
    assert_eq!(actual, run(&mut load(evaluator.into_hardware(), &weights, &options)));
}

#[test]
fn the_disks_cache_changes_no_bit_and_an_audit_sees_the_same() {
    let [_, (sparse, _)] = float_models();
    for weights in [sparse, firm_mixture().0] {
        let options = Options { capture: Some(Capture::Energy), ..Options::default() };
        let mut from_disk = load(cpu(), &weights, &with_ram(&weights, &cpu(), 0.3, options.clone()));
        let mut from_ram = load(cpu(), &weights, &options);
        assert_eq!(run(&mut from_disk), run(&mut from_disk));
        run(&mut from_ram);
        let [disk, ram] = [from_disk, from_ram].map(|mut it| it.take_traffic());
        assert_eq!((disk.picked, disk.cold_bytes_per_token), (ram.picked, ram.cold_bytes_per_token));
        assert!((disk.energy_kept.unwrap() - ram.energy_kept.unwrap()).abs() < 1e-4 && ram.disk.is_none());
    }
}

#[test]
fn a_prepared_file_runs_from_disk_with_its_sketches() {
    let weights = Weights::open(&Location::Gguf("tests/prepared/llama2.v1.gguf".into()), Quantisation::None).unwrap();
    let options = Options { hot_ratio: Some(0.0), exact: true, ..Options::default() };
    let tokens: Vec<u32> = (0..24).collect();
    let logits = |hardware, options: &Options| {
        let mut evaluator = load(hardware, &weights, options);
        assert_eq!(evaluator.summary().fetch, options.fetch);
        evaluator.feed(&tokens).unwrap();
        (evaluator.feed(&[1]).unwrap().to_vec(), evaluator.take_traffic().disk)
    };
    for options in [options.clone(), Options { exact: false, fetch: Some(0.7), ..options }] {
        let ((expected, _), (actual, disk)) =
            (logits(cpu(), &options), logits(cpu(), &with_ram(&weights, &cpu(), 0.5, options)));
        assert!(error(&actual, &expected) < 1e-5, "{}", error(&actual, &expected));
        // At most one read for each cluster of the two layers, though a neuron has three rows.
        assert!((1.0..=2.0 * 96.0 / 16.0 + 4.0).contains(&disk.unwrap().reads_per_token));
    }
}

#[test]
fn a_file_that_shrinks_or_changes_is_an_error_and_the_cpu_recovers_with_it() {
    use std::fs;

    let folder = tempfile::tempdir().unwrap();
    for model in [RandomModel::moe(), RandomModel { neurons: 416, ..RandomModel::powerinfer() }] {
        for hardware in [cpu()].into_iter().chain(gpu()) {
            let (path, on_gpu) = (model.write(folder.path()), hardware.gpu.is_some());
            let (whole, weights) =
                (fs::read(&path).unwrap(), Weights::open(&Location::Gguf(path.clone()), Quantisation::None).unwrap());
            let options = with_ram(&weights, &hardware, 0.0, partly_hot());
            let mut evaluator = load(hardware, &weights, &options);
            let (expected, modified) = (run(&mut evaluator), path.metadata().unwrap().modified().unwrap());

            // First the later layer is lost, and then the embeddings too.
            for (length, tokens) in [(whole.len() * 3 / 4, 1), (whole.len() * 3 / 4, PROMPT), (0, 1)] {
                fs::File::options().write(true).open(&path).unwrap().set_len(length as u64).unwrap();
                let message = evaluator.feed(&super::tokens()[..tokens]).unwrap_err().to_string();
                assert!(message.contains("model.gguf") && message.contains("became shorter"), "{message}");
            }
            if !on_gpu {
                let write = |bytes: &[u8], time| {
                    fs::write(&path, bytes).unwrap();
                    fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
                };
                write(&vec![0; whole.len()], modified + std::time::Duration::from_secs(2));
                assert!(evaluator.feed(&[1]).unwrap_err().to_string().contains("was written to"));
                write(&whole, modified);
                assert_eq!(run(&mut evaluator), expected);
            }
        }
    }
}

#[test]
fn where_memory_is_shared_one_budget_holds_one_copy() {
    let sizes = RandomModel { width: 256, head_size: 64, ..RandomModel::default() };
    let moe = RandomModel { experts: Some((12, 3)), neurons: 96, ..sizes };
    let sparse = RandomModel { powerinfer: true, neurons: 1152, ..sizes };
    // A budget this small would vanish within a real driver's reserve.
    let Some(mut hardware) = gpu().filter(|it| it.gpu.as_ref().is_some_and(|gpu| gpu.is_software())) else { return };
    hardware.machine.gpu.as_mut().unwrap().unified = true;
    for weights in [moe, sparse].map(|model| open(&floats(model))) {
        let options = Options { context: Some(32), ..Options::default() };
        let whole = plan(&weights, &hardware.machine, &options).unwrap().summary;
        assert_eq!((whole.host_bytes, whole.disk_bytes, whole.lanes.len()), (0, 0, 0));

        let budget = whole.vram_weight_bytes;
        let mut evaluator = load(hardware, &weights, &Options { ram_budget: Some(budget), ..options.clone() });
        let summary = evaluator.summary().clone();
        assert!(summary.vram_bytes + summary.host_bytes <= budget && summary.disk_bytes > 0, "{summary:?}");
        assert!(summary.host_bytes < whole.vram_weight_bytes / 10 && summary.hot_ratio > 0.3, "{summary:?}");
        check(&mut evaluator, &run(&mut load(cpu(), &weights, &options)), FLOAT_ERROR);
        hardware = evaluator.into_hardware();
    }
}

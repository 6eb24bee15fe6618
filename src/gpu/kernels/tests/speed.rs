//! Prints the speed of each format's products, for work on the kernels:
//! `cargo test --lib gpu::kernels::tests::speed -- --ignored --nocapture`. `EMBERLINE_TUNING` applies.

use super::{Bench, assert_close, on_benches, products};
use crate::Result;
use crate::format::block::Format;
use crate::gpu::kernels::{Epilogue, FloatRows, GpuRows, Kernels, Transform};
use crate::gpu::{Command, CommandList, Extent, Parameters, Timer, Tuning};
use crate::plan::RowLayout;

/// Rows that are made and checked. A matrix repeats them.
const DISTINCT_ROWS: usize = 32;

/// The heading of a column of the table, and how its tuning differs from the device's.
type Column = (&'static str, fn(&mut Tuning));

const MANY_TOKENS: [Column; 4] = [
    ("GEMM TFLOP/s", |_| ()),
    ("no matrices", |it| (it.matrix_side, it.thread_tokens) = (0, 8)),
    ("nor integers", |it| (it.matrix_side, it.integer_gemm, it.thread_tokens) = (0, false, 8)),
    ("f32", |it| *it = it.with_float_gemm()),
];

const ONE_TOKEN: [Column; 6] = [
    ("GEMV GB/s", |_| ()),
    ("floats", |it| it.integer_dot = false),
    ("rows 4", |it| it.dot_rows = 4),
    ("depth 2", |it| (it.dot_depth, it.narrow_dot_depth) = (2, 2)),
    ("depth 4", |it| (it.dot_depth, it.narrow_dot_depth) = (4, 4)),
    ("rows 4, depth 4", |it| (it.dot_rows, it.dot_depth, it.narrow_dot_depth) = (4, 4, 4)),
];

/// About `bytes` of rows, and the weights of the distinct ones.
fn large_matrix(bench: &Bench, format: Format, columns: usize, bytes: usize) -> Result<(GpuRows, Vec<Vec<f32>>)> {
    let (few, weights) = bench.matrix(format, DISTINCT_ROWS, columns)?;
    let packed = &bench.gpu.read::<u8>(&few.place).unwrap()[few.layout.start..];
    let repeats = bytes / packed.len();
    let layout = RowLayout { rows: repeats * DISTINCT_ROWS, start: 0, ..few.layout };
    Ok((GpuRows { place: bench.buffer(&packed.repeat(repeats))?, layout }, weights))
}

/// The least of several runs. The script's last call is the one that counts.
fn seconds(bench: &Bench, command_list: &CommandList, tokens: usize, runs: usize) -> f64 {
    let run = |_| {
        let mut timer = Timer::new(bench.gpu).unwrap();
        bench.gpu.submit([command_list.encode(bench.gpu, &Extent::of(tokens), Some(&mut timer))]).unwrap();
        timer.collect(bench.gpu).unwrap();
        timer.kernels.last().map(|it| it.seconds / it.calls as f64).unwrap()
    };
    (0..runs).map(run).fold(f64::MAX, f64::min)
}

#[test]
#[ignore = "measures"]
fn of_each_format() {
    on_benches(1, print_speeds);
}

fn print_speeds(bench: Bench) -> Result<()> {
    // Several times a large GPU's cache, unless the adapter is software.
    let software = bench.gpu.info.device_type == wgpu::DeviceType::Cpu;
    let (columns, bytes, batch, repeats) = if software { (1024, 1 << 18, 16, 1) } else { (8192, 256 << 20, 512, 5) };
    let inputs = bench.activations(1, columns);
    let [one, many] = [1, batch]
        .map(|tokens| (bench.source(&vec![inputs[0].clone(); tokens]).unwrap(), bench.input(tokens, columns).unwrap()));

    let (mut cases, mut commands) = (Vec::new(), Vec::new());
    for format in Format::ALL {
        let (rows, weights) = large_matrix(&bench, format, columns, bytes)?;
        let expected = products(&weights, &inputs);
        for (tokens, (_, change)) in ONE_TOKEN.map(|it| (1, it)).into_iter().chain(MANY_TOKENS.map(|it| (batch, it))) {
            let mut tuning = bench.gpu.tuning;
            change(&mut tuning);
            let (kernels, (source, input)) =
                (Kernels { tuning: &tuning, ..bench.kernels(0, tokens)? }, if tokens == 1 { &one } else { &many });
            let layout =
                RowLayout { rows: rows.layout.rows.min(if tokens == 1 { usize::MAX } else { 16384 }), ..rows.layout };
            let out =
                FloatRows { rows: bench.zeros(tokens * layout.rows)?, columns: DISTINCT_ROWS, pitch: layout.rows };
            let matmul = kernels.matmul(&GpuRows { layout, ..rows.clone() }, input, Epilogue::Store(&out), 0);
            let calls = [kernels.make_input(source, &Transform::None, input)].into_iter().chain(vec![matmul; repeats]);
            commands.push(calls.map(Command::from).collect());
            cases.push((layout, tokens, out, expected.clone()));
        }
    }
    // Linked at once, so that they compile side by side.
    let command_lists = bench.gpu.link(commands, &mut Parameters::new(bench.zeros(1 << 17)?)).unwrap();

    println!("{}, rows of {columns}; GEMM of {batch} tokens", bench.gpu.info.name);
    println!("| Format | {} | {} |", ONE_TOKEN.map(|it| it.0).join(" | "), MANY_TOKENS.map(|it| it.0).join(" | "));
    let mut cells = Vec::new();
    for (command_list, (layout, tokens, out, expected)) in command_lists.iter().zip(cases) {
        let time = seconds(&bench, command_list, tokens, repeats.min(3));
        let first_rows = bench.gpu.read::<f32>(&out.rows.slice(0, 4 * DISTINCT_ROWS)).unwrap();
        assert_close(&[first_rows], &expected, bench.rounding(tokens), (layout.format, tokens));
        if tokens == 1 {
            cells.push(format!("{:.2}", (layout.rows * layout.row_bytes()) as f64 / time / 1e9));
        } else {
            cells.push(format!("{:.3}", (2 * layout.rows * columns * tokens) as f64 / time / 1e12));
        }
        if cells.len() == ONE_TOKEN.len() + MANY_TOKENS.len() {
            println!("| {} | {} |", layout.format, std::mem::take(&mut cells).join(" | "));
        }
    }
    Ok(())
}

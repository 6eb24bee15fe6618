//! Makes buffers for a kernel, runs it, and reads them back.

use std::cell::RefCell;

use bytemuck::Pod;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::format::block::{self, Format, GROUP};
use crate::gpu::kernels::{Batch, Finish, GpuRows, Input, Kernels, Source, Tokens, Transform};
use crate::gpu::testing::tuned_and_baseline;
use crate::gpu::{Allocation, Binding, Call, Command, Gpu};
use crate::plan::{PITCH, RowLayout};

pub(super) struct Bench {
    pub gpu: Gpu,
    pub rng: RefCell<Pcg64>,
    allocations: RefCell<Vec<Allocation>>,
}

pub(super) fn benches() -> impl Iterator<Item = Bench> {
    let bench = |gpu| Bench { gpu, rng: Pcg64::seed_from_u64(1).into(), allocations: RefCell::default() };
    tuned_and_baseline().into_iter().map(bench)
}

impl Bench {
    pub(super) fn zeros(&self, words: usize) -> Binding {
        let allocation = self.gpu.allocate(4 * words).unwrap();
        let binding = allocation.binding();
        self.allocations.borrow_mut().push(allocation);
        binding
    }

    pub(super) fn buffer<T: Pod>(&self, values: &[T]) -> Binding {
        let binding = self.zeros(size_of_val(values) / 4);
        self.gpu.write(&binding, bytemuck::cast_slice(values)).unwrap();
        binding
    }

    pub(super) fn kernels(&self, position: usize, tokens: usize) -> Kernels<'_> {
        let batch =
            self.buffer(&[Batch { position: position as u32, tokens: tokens as u32, ..bytemuck::Zeroable::zeroed() }]);
        Kernels { tuning: &self.gpu.tuning, tokens: if tokens == 1 { Tokens::One } else { Tokens::Many }, batch }
    }

    pub(super) fn input(&self, tokens: usize, columns: usize) -> Input {
        let pitch = columns.next_multiple_of(PITCH);
        Input { values: self.zeros(tokens * pitch), quants: self.zeros(pitch / 4), scales: self.zeros(tokens + pitch) }
    }

    /// Rows with NaN between them, which no kernel may let in.
    pub(super) fn source(&self, rows: &[Vec<f32>]) -> Source {
        let (columns, pitch) = (rows[0].len(), rows[0].len().next_multiple_of(4));
        let padded = rows.iter().flat_map(|row| row.iter().copied().chain([f32::NAN; 3]).take(pitch));
        Source { rows: self.buffer(&padded.collect::<Vec<_>>()), columns, pitch }
    }

    pub(super) fn run(&self, tokens: usize, calls: impl IntoIterator<Item = Call>) {
        let commands = calls.into_iter().map(Command::from).collect();
        let script = self.gpu.link(vec![commands], &self.zeros(1024)).unwrap().remove(0);
        self.gpu.submit([script.encode(&self.gpu, tokens, None)]).unwrap();
    }

    pub(super) fn read(&self, source: &Source, tokens: usize) -> Vec<Vec<f32>> {
        let values = self.gpu.read::<f32>(&source.rows).unwrap();
        values.chunks(source.pitch).take(tokens).map(|row| row[..source.columns].to_vec()).collect()
    }

    pub(super) fn random(&self, rows: usize, columns: usize) -> Vec<Vec<f32>> {
        let mut rng = self.rng.borrow_mut();
        (0..rows).map(|_| (0..columns).map(|_| rng.random_range(-1.0..1.0)).collect()).collect()
    }

    /// Values that 8 bits hold exactly, with a scale that differs from group to group.
    pub(super) fn activations(&self, tokens: usize, columns: usize) -> Vec<Vec<f32>> {
        let exact = |(at, value): (usize, &f32)| {
            (if at % GROUP == 0 { 127.0 } else { (value * 127.0).round() }) / (32 << (at / GROUP % 3)) as f32
        };
        self.random(tokens, columns).iter().map(|row| row.iter().enumerate().map(exact).collect()).collect()
    }

    pub(super) fn pack(&self, format: Format, columns: usize, file_rows: &[Vec<u8>]) -> (GpuRows, Vec<Vec<f32>>) {
        let stride = format.packed_bytes(columns);
        let mut packed = vec![0xff; 32 + file_rows.len() * stride];
        let mut weights = vec![vec![0.0; columns]; file_rows.len()];
        for ((row, out), floats) in file_rows.iter().zip(packed[32..].chunks_mut(stride)).zip(&mut weights) {
            block::pack(format, row, out);
            block::dequantise(format, row, floats);
        }
        let layout = RowLayout { format, rows: file_rows.len(), columns, start: 32, stride };
        (GpuRows { place: self.buffer(&packed), layout }, weights)
    }

    pub(super) fn matrix(&self, format: Format, rows: usize, columns: usize) -> (GpuRows, Vec<Vec<f32>>) {
        let file_rows: Vec<_> =
            (0..rows).map(|_| block::random_row(format, columns, &mut self.rng.borrow_mut())).collect();
        self.pack(format, columns, &file_rows)
    }

    pub(super) fn product(&self, rows: &GpuRows, inputs: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let (tokens, kernels) = (inputs.len(), self.kernels(0, inputs.len()));
        let (input, out) =
            (self.input(tokens, rows.layout.columns), self.source(&vec![vec![7.0; rows.layout.rows]; tokens]));
        let prepare = kernels.prepare(&self.source(inputs), &Transform::None, &input);
        self.run(tokens, [prepare, kernels.product(rows, &input, Finish::Store(&out), 0)]);
        self.read(&out, tokens)
    }

    /// The error that rounding explains, as a share of the largest value. Matrix units take f16 factors.
    pub(super) fn rounding(&self, tokens: usize) -> f32 {
        if tokens > 1 && self.gpu.tuning.matrix_side > 0 { 2e-3 } else { 1e-4 }
    }
}

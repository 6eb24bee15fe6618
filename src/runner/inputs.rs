//! Makes what a pass is given for each token: its embeddings and its rotations. The tables stay in their files.

use std::sync::{Mutex, OnceLock, PoisonError};

use super::batch::{Row, Segment};
use crate::Result;
use crate::cpu::{self, Pool};
use crate::model::{Config, LayerEmbeddings, Matrix, Weights};

/// The fewest rows that are worth waking other threads for. The GPU idles until every row is made.
const LEAST_SHARED_ROWS: usize = 32;

pub(super) struct Tables {
    tokens: Matrix,
    /// The table of a model that learned its positions.
    positions: Option<Matrix>,
    by_layer: Option<LayerEmbeddings>,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
}

/// Room for a row as its file has it, and for one position as floats.
#[derive(Default)]
struct Scratch {
    stored_row: Vec<u8>,
    position_row: Vec<f32>,
}

/// Where the inputs of one row, or of several neighbours, go.
pub(super) struct Inputs<'a> {
    /// `[token][hidden_size]`
    pub residual: &'a mut [f32],
    /// `[token][layer_embeddings_width]`
    pub layer_rows: &'a mut [f32],
    /// `[token][rotation_pairs]`
    pub rotations: &'a mut [[f32; 2]],
}

impl Inputs<'_> {
    /// Takes away the room of the first so many `rows`.
    fn split_off(&mut self, rows: usize, config: &Config) -> Self {
        const HAS_ROOM: &str = "there is room for the longest batch";
        Self {
            residual: self.residual.split_off_mut(..rows * config.hidden_size).expect(HAS_ROOM),
            layer_rows: self.layer_rows.split_off_mut(..rows * config.layer_embeddings_width()).expect(HAS_ROOM),
            rotations: self.rotations.split_off_mut(..rows * config.rotation_pairs()).expect(HAS_ROOM),
        }
    }
}

/// One segment of a batch with these `rows`.
pub(super) struct Source<'a> {
    pub rows: &'a [Row],
    pub segment: &'a Segment<'a>,
    /// `[position][hidden_size]`, which stand in for the embeddings.
    pub given: Option<&'a [f32]>,
}

fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

impl Tables {
    pub(super) fn new(weights: &Weights, threads: usize) -> Self {
        Self {
            tokens: weights.embedding.clone(),
            positions: weights.positions.clone(),
            by_layer: weights.layer_embeddings.clone(),
            scratch: (0..threads).map(|_| Mutex::default()).collect(),
        }
    }

    /// Fills a segment's part of a batch's `inputs`.
    pub(super) fn make_inputs(&self, config: &Config, pool: &Pool, source: &Source, mut inputs: Inputs) -> Result<()> {
        let Segment { rows, position, .. } = source.segment;
        inputs.split_off(rows.start, config);
        let each_row = (*position..).zip(&source.rows[rows.clone()]);
        let each_row = Mutex::new(each_row.map(|(place, row)| (place, row, inputs.split_off(1, config))));
        let next_row = || each_row.lock().unwrap_or_else(PoisonError::into_inner).next();
        let failure = OnceLock::new();
        let work = |thread: usize| {
            let mut scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
            while let Some((place, row, out)) = next_row() {
                let position = place - row.mask.hidden();
                config.rotations(position, source.segment.is_long, out.rotations);
                let embedded = match source.given {
                    Some(given) => {
                        out.residual.copy_from_slice(&given[position * config.hidden_size..][..config.hidden_size]);
                        Ok(())
                    }
                    None => self.embed(config, row.token, position, &mut scratch, out.residual),
                };
                if let Err(error) = embedded.and_then(|()| self.embed_by_layer(row.token, &mut scratch, out.layer_rows))
                {
                    failure.get_or_init(|| error);
                    return;
                }
            }
        };
        if rows.len() < LEAST_SHARED_ROWS {
            work(0)
        } else {
            pool.run(&work)
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn embed(
        &self,
        config: &Config,
        token: u32,
        position: usize,
        scratch: &mut Scratch,
        out: &mut [f32],
    ) -> Result<()> {
        self.tokens.fetch_row(token as usize, &mut scratch.stored_row, out)?;
        if config.scalars.normalises_embedding {
            cpu::normalise_unweighted(out, config.output_norm.epsilon);
        }
        scale(out, config.scalars.embedding_scale);
        if let Some(table) = &self.positions {
            scratch.position_row.resize(out.len(), 0.0);
            table.fetch_row(position, &mut scratch.stored_row, &mut scratch.position_row)?;
            cpu::add_to_each(out, &scratch.position_row);
        }
        Ok(())
    }

    /// Writes a token's row of the table of the layers' embeddings, if there is one.
    fn embed_by_layer(&self, token: u32, scratch: &mut Scratch, out: &mut [f32]) -> Result<()> {
        if let Some(LayerEmbeddings { table, table_scale, .. }) = &self.by_layer {
            table.fetch_row(token as usize, &mut scratch.stored_row, out)?;
            scale(out, *table_scale);
        }
        Ok(())
    }
}

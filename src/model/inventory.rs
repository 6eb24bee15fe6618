//! Lists the matrices that a model multiplies by.

use super::{DenseWeights, Down, Expert, HyperConnection, LatentWeights, LayerWeights, Matrix, Predictor, Weights};

impl Matrix {
    pub(crate) fn packed_bytes(&self) -> usize {
        self.rows * self.format.packed_bytes(self.columns)
    }
}

impl DenseWeights {
    /// The gate, down and any up matrix.
    pub(crate) fn neuron_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let (Down::ByOutput(down) | Down::ByNeuron(down)) = &self.down;
        [&self.gate, down].into_iter().chain(&self.up)
    }
}

impl Expert {
    pub(crate) fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [&self.gate].into_iter().chain(&self.up).chain([&self.down])
    }
}

impl LatentWeights {
    /// The matrices of each of its products, in the order in which they run.
    pub(crate) fn products(&self) -> impl Iterator<Item = Vec<&Matrix>> {
        let query_up = self.query_up.iter().map(|(_, matrix)| vec![matrix]);
        query_up.chain([self.key_up.iter().collect(), self.value_up.iter().collect()])
    }
}

impl HyperConnection {
    /// The matrices of each of its two products, in the order in which they are stacked.
    pub(crate) fn products(&self) -> [Vec<&Matrix>; 2] {
        [[&self.down].into_iter().chain(&self.inject).collect(), vec![&self.up]]
    }
}

impl LayerWeights {
    pub(crate) fn predictor(&self) -> Option<&Predictor> {
        self.dense.as_ref()?.predictor.as_ref()
    }

    /// Every matrix but the routed experts'.
    pub(crate) fn shared_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let latent = self.latent.iter().flat_map(LatentWeights::products).flatten();
        let mixer = self.projections.iter().chain(latent).chain(&self.attention_output);
        let embedding = self.layer_embedding.iter().flat_map(|embedding| [&embedding.gate, &embedding.output]);
        let neurons = self.dense.iter().flat_map(DenseWeights::neuron_matrices);
        let predictor = self.predictor().into_iter().flat_map(|predictor| [&predictor.reduce, &predictor.expand]);
        let router = self.moe.iter().flat_map(|moe| [&moe.router].into_iter().chain(&moe.shared_gate));
        let connections = self.connections.iter().flatten().flat_map(HyperConnection::products).flatten();
        let indexer = self.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
        let ngrams = self.ngrams.iter().flat_map(|ngrams| [&ngrams.key, &ngrams.value]);
        mixer
            .chain(neurons)
            .chain(predictor)
            .chain(router)
            .chain(connections)
            .chain(indexer)
            .chain(ngrams)
            .chain(embedding)
    }

    /// The matrices of the first expert, if there are experts. The others have the same shapes and formats.
    pub(crate) fn expert_matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.moe.iter().flat_map(|moe| moe.experts[0].matrices())
    }
}

impl Weights {
    /// The bytes of all layers and the output head, once they are loaded.
    pub(crate) fn packed_bytes(&self) -> usize {
        let connection = self.output_connection.iter().flat_map(HyperConnection::products).flatten();
        let embeddings = self.layer_embeddings.iter().map(|embeddings| &embeddings.projection);
        let mut bytes = connection.chain(embeddings).chain([&self.output]).map(Matrix::packed_bytes).sum();
        for layer in &self.layers {
            bytes += layer.shared_matrices().map(Matrix::packed_bytes).sum::<usize>();
            let experts = layer.moe.as_ref().map_or(0, |moe| moe.experts.len());
            bytes += experts * layer.expert_matrices().map(Matrix::packed_bytes).sum::<usize>();
        }
        bytes
    }
}

//! Compiles each variant of a kernel once, and keeps the result on disk.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use super::shader::{Access, FILES, ShaderSource, Variant};
use super::{CacheFile, native};

pub(super) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub source: ShaderSource,
}

pub(super) struct Pipelines {
    compiled: Mutex<HashMap<Variant, Arc<Pipeline>>>,
    /// The driver's pipeline cache, its file, and how many bytes were loaded from that file.
    disk: Option<(wgpu::PipelineCache, CacheFile, usize)>,
    /// Some text of the shaders, and what a test has put in its place.
    #[cfg(test)]
    fault: Option<(&'static str, &'static str)>,
    /// Whether a test wants every kernel to do nothing.
    #[cfg(test)]
    are_empty: bool,
    /// Whether shaders keep their bounds checks. Only tests ask for that.
    pub checks_bounds: bool,
}

/// The most bytes of a pipeline cache that are loaded. A cache only grows, so a larger one is begun again.
const LARGEST_CACHE: usize = 64 << 20;

impl Pipelines {
    pub(super) fn new(device: &wgpu::Device, info: &wgpu::AdapterInfo) -> Self {
        let key = wgpu::util::pipeline_cache_key(info);
        let disk = key.filter(|_| device.features().contains(wgpu::Features::PIPELINE_CACHE)).map(|key| {
            let file = CacheFile::new(&key);
            let data = file.read().filter(|data| data.len() <= LARGEST_CACHE);
            (native::pipeline_cache(device, data.as_deref()), file, data.map_or(0, |data| data.len()))
        });
        Self {
            compiled: Mutex::default(),
            disk,
            #[cfg(test)]
            fault: None,
            #[cfg(test)]
            are_empty: false,
            checks_bounds: false,
        }
    }

    #[cfg(test)]
    pub(super) fn plant(&mut self, sound: &'static str, faulty: &'static str) {
        self.fault = Some((sound, faulty));
    }

    #[cfg(test)]
    pub(super) fn leave_empty(&mut self) {
        self.are_empty = true;
    }

    /// Those that have been asked for.
    #[cfg(test)]
    pub(super) fn variants(&self) -> Vec<Variant> {
        self.compiled.lock().unwrap().keys().cloned().collect()
    }

    /// Translates a `source` for every back end, and changes it as the test asked.
    #[cfg(test)]
    fn under_test(&self, variant: &Variant, source: ShaderSource) -> ShaderSource {
        if self.are_empty {
            return ShaderSource { wgsl: "@compute @workgroup_size(1) fn main() {}".into(), ..source };
        }
        super::translation::check(variant, &source);
        match self.fault {
            Some((sound, faulty)) => ShaderSource { wgsl: source.wgsl.replace(sound, faulty), ..source },
            None => source,
        }
    }

    /// All that the shaders are made from.
    pub(super) fn sources(&self) -> impl std::hash::Hash {
        cfg_select! {
            test => { (FILES, self.fault) }
            _ => { FILES }
        }
    }

    /// The pipeline of each variant. New ones are compiled side by side.
    pub(super) fn get(&self, device: &wgpu::Device, variants: &[&Variant]) -> Vec<Arc<Pipeline>> {
        let mut compiled = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let missing: HashSet<_> = variants.iter().copied().filter(|it| !compiled.contains_key(it)).collect();
        std::thread::scope(|scope| {
            let jobs: Vec<_> = missing.iter().map(|&it| (it, scope.spawn(|| self.compile(device, it)))).collect();
            for (variant, job) in jobs {
                let pipeline = job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                compiled.insert(variant.clone(), Arc::new(pipeline));
            }
        });
        if let Some((cache, file, length)) = self.disk.as_ref().filter(|_| !missing.is_empty())
            && let Some(data) = cache.get_data().filter(|data| data.len() != *length)
        {
            file.write(&data);
        }
        variants.iter().map(|variant| compiled[*variant].clone()).collect()
    }

    fn compile(&self, device: &wgpu::Device, variant: &Variant) -> Pipeline {
        let source = variant.assemble();
        #[cfg(test)]
        let source = self.under_test(variant, source);
        let entries = source.buffers.iter().zip(0..).map(|((_, access), binding)| {
            let ty = match access {
                Access::Uniform => wgpu::BufferBindingType::Uniform,
                _ => wgpu::BufferBindingType::Storage { read_only: *access == Access::Read },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        });
        let label = Some(variant.kernel);
        let entries = &entries.collect::<Vec<_>>();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let groups = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&groups)),
            module: &native::trusted_module(device, variant.kernel, &source.wgsl, self.checks_bounds),
            entry_point: None,
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: self.disk.as_ref().map(|(cache, ..)| cache),
        });
        Pipeline { compute, layout, source }
    }
}

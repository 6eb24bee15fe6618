//! Has AMD's compiler in Mesa's RADV build the kernels that a Radeon would get. With `RADV_FORCE_FAMILY` set, the driver
//! needs no card. wgpu cannot open such a device, so the SPIR-V goes to Vulkan directly.

use std::collections::{BTreeMap, HashSet};

use ash::{khr, vk};
use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::hal::api::Vulkan;

use super::radv_layers;
use crate::gpu::check::{Bench, Findings, check_kernels};
use crate::gpu::shader::{Access, FILES, ShaderSource};
use crate::gpu::{Gpu, Tuning, adapters};

/// A device that only compiles. Its objects last until the test ends.
struct Compiler {
    device: ash::Device,
    properties: khr::pipeline_executable_properties::Device,
}

impl Compiler {
    fn new(adapter: &wgpu::Adapter) -> Self {
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let extensions = [khr::pipeline_executable_properties::NAME.as_ptr()];
        let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        // SAFETY: the instance is never dropped, and `info` borrows all that it points to.
        unsafe {
            let native = adapter.as_hal::<Vulkan>().unwrap();
            let instance = native.shared_instance().raw_instance();
            let device = instance.create_device(native.raw_physical_device(), &info, None).unwrap();
            Self { properties: khr::pipeline_executable_properties::Device::new(instance, &device), device }
        }
    }

    /// The compiler's figures for a kernel, by name.
    fn statistics(&self, source: &ShaderSource) -> BTreeMap<String, u64> {
        let module = naga::front::wgsl::parse_str(&source.wgsl).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
        let options = spv::Options {
            lang_version: (1, 6),
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            ..spv::Options::default()
        };
        let words = spv::write_vec(&module, &info, &options, None).unwrap();
        let binding = |((_, access), index): (&(&str, Access), u32)| {
            let kind = match access {
                Access::Uniform => vk::DescriptorType::UNIFORM_BUFFER,
                _ => vk::DescriptorType::STORAGE_BUFFER,
            };
            let binding = vk::DescriptorSetLayoutBinding::default().binding(index).descriptor_type(kind);
            binding.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE)
        };
        let bindings: Vec<_> = source.buffers.iter().zip(0..).map(binding).collect();

        // SAFETY: each description borrows all that it points to, nothing runs, and RADV's figures are all integers.
        unsafe {
            let device = &self.device;
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&set, None).unwrap()];
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .flags(vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE)
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None).unwrap())
                .name(c"main");
            let pipeline = vk::ComputePipelineCreateInfo::default()
                .flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR)
                .stage(stage)
                .layout(device.create_pipeline_layout(&layout, None).unwrap());
            let pipeline = device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None).unwrap()[0];
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
            let all = self.properties.get_pipeline_executable_statistics(&executable).unwrap();
            all.iter().map(|it| (it.name_as_c_str().unwrap().to_string_lossy().into_owned(), it.value.u64)).collect()
        }
    }
}

#[test]
#[ignore = "needs RADV_FORCE_FAMILY, as .ci/platforms sets it"]
fn amds_compiler_builds_every_kernel_and_spills_no_vector_register() {
    let all = adapters();
    let find = |driver: &str| all.iter().find(|it| it.get_info().driver.contains(driver)).expect(driver);
    let radeon = find("radv");
    let offered = Tuning::with_every_feature(radeon, radeon.features(), &radeon.limits());
    println!("{}: {offered:?}", radeon.get_info().name);

    // The checks run with empty kernels, only to say which they need.
    let mut gpu = Gpu::open(find("llvmpipe")).unwrap();
    gpu.pipelines.leave_empty();
    let mut ask_for = |tuning, only| {
        gpu.tuning = tuning;
        check_kernels(&gpu, &mut Findings::new(only, &|_| ()));
    };
    ask_for(offered, "tuned");
    let halves = Tuning { half_gemm: offered.half_gemm, integer_dot: false, ..offered.with_float_gemm() };
    ask_for(halves, "tuned row dots");
    for tuning in [Tuning { matrix_side: 0, ..offered }, halves, halves.with_float_gemm()] {
        for tuning in tuning.with_each_tile() {
            ask_for(tuning, "tuned row dots, Q6_K, many");
        }
    }

    let mut variants: HashSet<_> = gpu.pipelines.variants().into_iter().collect();
    // Decoding alone and in company, each width of tile on matrix units, and the prompts of the other GEMMs.
    let batches = [1, 8, 32, 128, 512].map(|tokens| (offered, tokens));
    for (tuning, tokens) in batches.into_iter().chain([(Tuning { matrix_side: 0, ..offered }, 512), (halves, 512)]) {
        let calls = radv_layers::calls(&Bench::new(&gpu, tuning), tokens).unwrap();
        variants.extend(calls.into_iter().map(|call| call.variant));
    }
    let deepest = Tuning { dot_depth: 4, dot_rows: 4, narrow_dot_depth: 4, ..offered };
    variants.extend(radv_layers::calls(&Bench::new(&gpu, deepest), 1).unwrap().into_iter().map(|call| call.variant));

    let (compiler, mut most_registers, mut spilling) = (Compiler::new(radeon), BTreeMap::new(), Vec::new());
    for variant in &variants {
        let statistics = compiler.statistics(&variant.assemble());
        let most = most_registers.entry(variant.kernel).or_insert(0);
        *most = statistics["VGPRs"].max(*most);
        if statistics["Spilled VGPRs"] > 0 {
            spilling.push(format!("{} of {variant:?}", statistics["Spilled VGPRs"]));
        }
    }
    println!("{} variants, with at most these vector registers: {most_registers:?}", variants.len());
    let is_offered = |kernel: &str| offered.matrix_side > 0 || !kernel.ends_with("cooperative");
    for &(kernel, _) in FILES.iter().filter(|(path, _)| !path.starts_with("lib/") && is_offered(path)) {
        assert!(most_registers.contains_key(kernel), "nothing asked for {kernel}: add it to radv_layers.rs");
    }
    assert!(spilling.is_empty(), "{}", spilling.join("\n"));
}

//! In tests, every variant of a kernel that is compiled is also translated for each of wgpu's back ends.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Block, Expression, Handle, Module, Statement, TypeInner};

use super::shader::{Access, Define, ShaderSource, Variant};

static DONE: LazyLock<Mutex<HashSet<Variant>>> = LazyLock::new(Mutex::default);

pub(super) fn check(variant: &Variant, source: &ShaderSource) {
    if !DONE.lock().unwrap().insert(variant.clone()) {
        return;
    }
    let wgsl = &source.wgsl;
    let module = naga::front::wgsl::parse_str(wgsl).unwrap_or_else(|it| panic!("{}", it.emit_to_string(wgsl)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.unwrap_or_else(|it| panic!("{}", it.emit_to_string(wgsl)));
    let refused = |language: &str, error: &dyn std::fmt::Display| panic!("no {language} for {variant:?}: {error}");

    // A batch is a storage buffer only on a device that has one to spare.
    let storage = source.buffers.iter().filter(|&&(name, access)| access != Access::Uniform && name != "batch").count();
    assert!(storage as u32 <= wgpu::Limits::default().max_storage_buffers_per_shader_stage, "{variant:?}");
    // Rust counts a kernel's workgroup memory, to see whether a codebook fits beside it.
    if let Some(&Define::Number(counted)) = variant.defines.get("WORKGROUP_BYTES") {
        let shared = module.global_variables.iter().filter(|(_, it)| it.space == AddressSpace::WorkGroup);
        let declared: u32 = shared.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx())).sum();
        assert!(declared <= counted, "{declared} bytes of workgroup memory in {variant:?}");
    }
    // NVIDIA's driver 580 gives wrong values for an array of `bool` in workgroup memory.
    assert!(!wgsl.lines().any(|line| line.starts_with("var<workgroup>") && line.contains("bool")), "{variant:?}");

    // Only Vulkan has matrices of 16, and DX12 has none. Debian's validator predates them.
    let (is_cooperative, is_wide) = (variant.kernel.ends_with("cooperative"), variant.defines.contains_key("SIDE_16"));
    let options = spv::Options { lang_version: (1, 6), ..spv::Options::default() };
    match spv::write_vec(&module, &info, &options, None) {
        Ok(words) if !is_cooperative => validate_spirv(variant, &words),
        Ok(_) => {}
        Err(error) => refused("SPIR-V", &error),
    }
    // Metal loads and stores a matrix only through a pointer to scalars, which naga does not check.
    if variant.kernel == "gemm_cooperative" && !is_wide {
        for name in ["weight_tile", "input_tile", "results"] {
            let (_, tile) = module.global_variables.iter().find(|(_, it)| it.name.as_deref() == Some(name)).unwrap();
            let TypeInner::Array { base, .. } = module.types[tile.ty].inner else { panic!("{name} is no array") };
            assert!(matches!(module.types[base].inner, TypeInner::Scalar(_)), "{name} in {variant:?}");
        }
    }
    let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..msl::Options::default() };
    match (!is_wide).then(|| msl::write_string(&module, &info, &options, &msl::PipelineOptions::default())) {
        Some(Ok((_, translated))) => {
            for name in &translated.entry_point_names {
                if let Err(error) = name {
                    refused("MSL", error);
                }
            }
        }
        Some(Err(error)) => refused("MSL", &error),
        None => {}
    }
    // With neither subgroups nor f16 the compiler may be FXC, which stops at shader model 5.1.
    let needs_dxc = wgsl.contains("@builtin(subgroup") || wgsl.contains("enable f16");
    assert!(needs_dxc || !writes_a_chosen_lane(&module, &info), "{variant:?}");
    let shader_model = if needs_dxc { hlsl::ShaderModel::V6_4 } else { hlsl::ShaderModel::V5_1 };
    let (options, pipeline) =
        (hlsl::Options { shader_model, ..hlsl::Options::default() }, hlsl::PipelineOptions::default());
    match (!is_cooperative)
        .then(|| hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(&module, &info, None))
    {
        Some(Ok(translated)) => {
            for name in &translated.entry_point_names {
                if let Err(error) = name {
                    refused("HLSL", error);
                }
            }
        }
        Some(Err(error)) => refused("HLSL", &error),
        None => {}
    }
}

/// Whether the module writes to a vector's lane whose number is known only at run time, which FXC refuses.
fn writes_a_chosen_lane(module: &Module, info: &ModuleInfo) -> bool {
    let helpers = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate().map(|(at, entry)| (&entry.function, info.get_entry_point(at)));
    helpers.chain(entries).any(|(function, types)| {
        stored_pointers(&function.body).into_iter().any(|pointer| {
            let Expression::Access { base, index } = function.expressions[pointer] else { return false };
            let target = types[base].ty.inner_with(&module.types).pointer_base_type();
            !matches!(function.expressions[index], Expression::Literal(_) | Expression::Constant(_))
                && target.is_some_and(|it| matches!(it.inner_with(&module.types), TypeInner::Vector { .. }))
        })
    })
}

fn stored_pointers(block: &Block) -> Vec<Handle<Expression>> {
    let within = |statement: &Statement| match statement {
        Statement::Store { pointer, .. } => vec![*pointer],
        Statement::Block(block) => stored_pointers(block),
        Statement::If { accept: first, reject: second, .. }
        | Statement::Loop { body: first, continuing: second, .. } => [first, second].map(stored_pointers).concat(),
        Statement::Switch { cases, .. } => cases.iter().flat_map(|case| stored_pointers(&case.body)).collect(),
        _ => Vec::new(),
    };
    block.iter().flat_map(within).collect()
}

/// Checks SPIR-V with `spirv-val`. A missing `spirv-val` is an error only in CI.
fn validate_spirv(variant: &Variant, words: &[u32]) {
    let mut command = Command::new("spirv-val");
    command.args(["--target-env", "vulkan1.3", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound && std::env::var_os("CI").is_none() => return,
        child => child.expect("CI needs spirv-val: install spirv-tools"),
    };
    child.stdin.take().unwrap().write_all(bytemuck::cast_slice(words)).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{variant:?}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn only_a_write_to_a_lane_that_is_chosen_at_run_time_is_found() {
    for (statement, is_found) in [("v[n] = 1u;", true), ("v[1] = v[n];", false), ("a[n] = 1u;", false)] {
        let wgsl = format!("fn f(n: u32) {{ var v = vec4(0u); var a: array<u32, 4>; if n > 0u {{ {statement} }} }}");
        let module = naga::front::wgsl::parse_str(&wgsl).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
        assert_eq!(writes_a_chosen_lane(&module, &info), is_found, "{statement}");
    }
}

//! In tests, every variant of a kernel that is compiled is also translated for each of wgpu's back ends.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, FunctionInfo, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Block, Expression, Function, Handle, Module, Statement, TypeInner};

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

    // These are storage buffers only on a device that has bindings to spare.
    let spare = ["batch", "hot_gates", "next_host_copy", "next_prefetched", "prefetched"];
    let storage =
        source.buffers.iter().filter(|(name, access)| *access != Access::Uniform && !spare.contains(name)).count();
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
    assert!(is_wide || !moves_a_matrix_through_vectors(&module, &info), "{variant:?}");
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

/// Each function of a module, with the types of its expressions.
fn functions<'a>(module: &'a Module, info: &'a ModuleInfo) -> impl Iterator<Item = (&'a Function, &'a FunctionInfo)> {
    let helpers = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    helpers.chain(module.entry_points.iter().enumerate().map(|(at, entry)| (&entry.function, info.get_entry_point(at))))
}

fn points_to_a_vector(module: &Module, types: &FunctionInfo, pointer: Handle<Expression>) -> bool {
    let target = types[pointer].ty.inner_with(&module.types).pointer_base_type();
    target.is_some_and(|it| matches!(it.inner_with(&module.types), TypeInner::Vector { .. }))
}

/// Whether the module loads or stores a cooperative matrix through a pointer to a vector.
fn moves_a_matrix_through_vectors(module: &Module, info: &ModuleInfo) -> bool {
    functions(module, info).any(|(function, types)| {
        let loads = function.expressions.iter().filter_map(|(_, expression)| match expression {
            Expression::CooperativeLoad { data, .. } => Some(data.pointer),
            _ => None,
        });
        let stores = statements(&function.body).into_iter().filter_map(|statement| match statement {
            Statement::CooperativeStore { data, .. } => Some(data.pointer),
            _ => None,
        });
        loads.chain(stores).any(|pointer| points_to_a_vector(module, types, pointer))
    })
}

/// Whether the module writes to a vector's lane whose number is known only at run time, which FXC refuses.
fn writes_a_chosen_lane(module: &Module, info: &ModuleInfo) -> bool {
    functions(module, info).any(|(function, types)| {
        statements(&function.body).into_iter().any(|statement| {
            let Statement::Store { pointer, .. } = *statement else { return false };
            let Expression::Access { base, index } = function.expressions[pointer] else { return false };
            !matches!(function.expressions[index], Expression::Literal(_) | Expression::Constant(_))
                && points_to_a_vector(module, types, base)
        })
    })
}

/// The statements of a block that hold no others, at any depth.
fn statements(block: &Block) -> Vec<&Statement> {
    let mut all = Vec::new();
    for statement in block {
        match statement {
            Statement::Block(block) => all.extend(statements(block)),
            Statement::If { accept: first, reject: second, .. }
            | Statement::Loop { body: first, continuing: second, .. } => {
                all.extend([first, second].map(statements).concat())
            }
            Statement::Switch { cases, .. } => all.extend(cases.iter().flat_map(|case| statements(&case.body))),
            _ => all.push(statement),
        }
    }
    all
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

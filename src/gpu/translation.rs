//! In tests, every variant of a kernel that is compiled is also translated for each of wgpu's back ends.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::shader::{Access, Source, Variant};

static DONE: LazyLock<Mutex<HashSet<Variant>>> = LazyLock::new(Mutex::default);

pub(super) fn check(variant: &Variant, source: &Source) {
    if !DONE.lock().unwrap().insert(variant.clone()) {
        return;
    }
    let wgsl = &source.wgsl;
    let module = naga::front::wgsl::parse_str(wgsl).unwrap_or_else(|it| panic!("{}", it.emit_to_string(wgsl)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.unwrap_or_else(|it| panic!("{}", it.emit_to_string(wgsl)));
    let refused = |language: &str, error: &dyn std::fmt::Display| panic!("no {language} for {variant:?}: {error}");

    let storage = source.buffers.iter().filter(|(_, access)| *access != Access::Uniform).count();
    assert!(storage as u32 <= wgpu::Limits::default().max_storage_buffers_per_shader_stage, "{variant:?}");

    // Only Vulkan has matrices of 16, and DX12 has none. Debian's validator predates them.
    let (is_cooperative, is_wide) = (variant.kernel.ends_with("cooperative"), variant.defines.contains_key("SIDE_16"));
    let options = spv::Options { lang_version: (1, 6), ..spv::Options::default() };
    match spv::write_vec(&module, &info, &options, None) {
        Ok(words) if !is_cooperative => validate_spirv(variant, &words),
        Ok(_) => {}
        Err(error) => refused("SPIR-V", &error),
    }
    let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..msl::Options::default() };
    match (!is_wide).then(|| msl::write_string(&module, &info, &options, &msl::PipelineOptions::default())) {
        Some(Ok((_, translated))) => {
            translated.entry_point_names.iter().filter_map(|it| it.as_ref().err()).for_each(|it| refused("MSL", it))
        }
        Some(Err(error)) => refused("MSL", &error),
        None => {}
    }
    // Without subgroups the compiler may be FXC, which stops at this model.
    let has_subgroups = wgsl.contains("@builtin(subgroup");
    let shader_model = if has_subgroups { hlsl::ShaderModel::V6_4 } else { hlsl::ShaderModel::V5_1 };
    let (options, pipeline) =
        (hlsl::Options { shader_model, ..hlsl::Options::default() }, hlsl::PipelineOptions::default());
    match (!is_cooperative)
        .then(|| hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(&module, &info, None))
    {
        Some(Ok(translated)) => {
            translated.entry_point_names.iter().filter_map(|it| it.as_ref().err()).for_each(|it| refused("HLSL", it))
        }
        Some(Err(error)) => refused("HLSL", &error),
        None => {}
    }
}

/// Needs `spirv-val` only in CI.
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

use wgpu::WriteOnly;

use crate::cpu::{HostMemory, copy_streaming};

#[test]
fn host_memory_is_zeroed_and_aligned() {
    for (bytes, alignment) in [(0, 4096), (100, 4096), ((2 << 20) + 1, 2 << 20)] {
        let mut memory = HostMemory::new(bytes).unwrap();
        assert_eq!((memory.len(), memory.as_ptr().addr() % alignment), (bytes, 0));
        assert!(memory.iter().all(|&byte| byte == 0));
        memory.fill(1);
    }
    let error = HostMemory::new(usize::MAX / 2).err().unwrap();
    assert!(error.to_string().contains("MiB of RAM"), "{error}");
}

#[test]
fn a_streaming_copy_fills_exactly_its_destination() {
    let source: Vec<u8> = (1..=200).collect();
    for (start, len) in (0..17).flat_map(|start| [0, 3, 16, 47, 200].map(|len| (start, len))) {
        let (mut found, mut expected) = ([0; 256], [0; 256]);
        copy_streaming(WriteOnly::from_mut(&mut found[start..start + len]), &source[..len]);
        expected[start..start + len].copy_from_slice(&source[..len]);
        assert_eq!(found, expected);
    }
}

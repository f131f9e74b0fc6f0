//! Writes just enough BTF to describe the keys and values of the agent's own maps.
//!
//! With BTF, `bpftool map dump` prints field names instead of raw bytes. The format is described in
//! the kernel's `Documentation/bpf/btf.rst`. Loading it does not need the kernel's own BTF.

const MAGIC: u16 = 0xeb9f;
const VERSION: u8 = 1;
const HEADER_SIZE: u32 = 24;
const KIND_INT: u32 = 1;
const KIND_ARRAY: u32 = 3;
const KIND_STRUCT: u32 = 4;

/// A type that has been added to a [`Btf`].
#[derive(Clone, Copy)]
pub struct Type {
    pub id: u32,
    size: u32,
}

pub struct Btf {
    types: Vec<u32>,
    strings: Vec<u8>,
    last_id: u32,
}

impl Btf {
    pub fn new() -> Self {
        // The string at offset 0 must be the empty one.
        Self { types: Vec::new(), strings: vec![0], last_id: 0 }
    }

    pub fn unsigned(&mut self, bits: u32) -> Type {
        let (name, size) = (self.string(&format!("u{bits}")), bits / 8);
        self.add(size, [name, KIND_INT << 24, size, bits])
    }

    pub fn array(&mut self, element: Type, index: Type, length: u32) -> Type {
        self.add(element.size * length, [0, KIND_ARRAY << 24, 0, element.id, index.id, length])
    }

    /// Adds a struct with no padding between its fields, as every map type is.
    pub fn structure(&mut self, name: &str, fields: &[(&str, Type)]) -> Type {
        let (mut members, mut size) = (Vec::new(), 0);
        for (name, field) in fields {
            members.extend([self.string(name), field.id, size * 8]);
            size += field.size;
        }
        let head = [self.string(name), KIND_STRUCT << 24 | fields.len() as u32, size];
        self.add(size, head.into_iter().chain(members))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let types: &[u8] = bytemuck::cast_slice(&self.types);
        // After the header's own size come the offset and length of the types, and of the strings.
        let sizes =
            [HEADER_SIZE, 0, types.len() as u32, types.len() as u32, self.strings.len() as u32];
        [&MAGIC.to_ne_bytes(), &[VERSION, 0], bytemuck::cast_slice(&sizes), types, &self.strings]
            .concat()
    }

    fn add(&mut self, size: u32, words: impl IntoIterator<Item = u32>) -> Type {
        self.types.extend(words);
        self.last_id += 1;
        Type { id: self.last_id, size }
    }

    fn string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }
}

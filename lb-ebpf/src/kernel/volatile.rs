//! Volatile access to map values, which other CPUs and the agent may write while a program runs.
//!
//! A plain reference would let the compiler read a field twice, or reuse an earlier read and so
//! remove the check that was meant to catch a race. Every access through [`Shared`] happens exactly
//! once, at the point where the code has it.

use core::mem::MaybeUninit;

use aya_ebpf::btf_maps::{Array, HashMap, LruHashMap};

use super::compiler_barrier;

/// A pointer to a map's value, or to a part of one. `T` must consist of plain integers.
///
/// The kernel reuses a replaced entry's memory at once, so copy what you need and then check the
/// copy.
pub struct Shared<T>(*mut T);

impl<T> Clone for Shared<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T: Copy> Shared<T> {
    /// Wraps a part of a socket's storage, which stays valid for the whole run of the program.
    #[inline(always)]
    pub fn of(value: &mut T) -> Self {
        Self(value)
    }

    /// Returns a pointer to one field. The closure is applied to a dummy value, only to find the
    /// field's offset.
    #[inline(always)]
    pub fn at<F>(self, field: impl FnOnce(&T) -> &F) -> Shared<F> {
        let dummy = MaybeUninit::<T>::zeroed();
        // SAFETY: zeroes are a valid `T`.
        let part = core::ptr::from_ref(field(unsafe { dummy.assume_init_ref() }));
        let offset = part.addr().wrapping_sub(dummy.as_ptr().addr());
        // The verifier checks each access against the value's bounds.
        Shared(self.0.wrapping_byte_add(offset).cast())
    }

    #[inline(always)]
    pub fn read<F: Copy>(self, field: impl FnOnce(&T) -> &F) -> F {
        self.at(field).get()
    }

    #[inline(always)]
    pub fn write<F: Copy>(self, field: impl FnOnce(&T) -> &F, value: F) {
        self.at(field).set(&value);
    }

    #[inline(always)]
    pub fn get(self) -> T {
        let mut copy = MaybeUninit::<T>::uninit();
        // SAFETY: the entry stays mapped while the program runs, and any bytes are a valid `T`.
        unsafe {
            by_words::<T>(|offset, size| transfer::<true>(self.0, copy.as_mut_ptr(), offset, size));
            copy.assume_init()
        }
    }

    /// Copies the value one word at a time. With [`Self::get`], a large value would pass through
    /// registers all at once and be spilled to the stack.
    #[inline(always)]
    pub fn copy_to(self, copy: &mut T) {
        by_words::<T>(|offset, size| {
            // SAFETY: the entry stays mapped while the program runs, and any bytes are a valid `T`.
            unsafe { transfer::<true>(self.0, copy, offset, size) };
            compiler_barrier();
        });
    }

    #[inline(always)]
    pub fn set(self, value: &T) {
        // SAFETY: the entry stays mapped while the program runs.
        by_words::<T>(|offset, size| unsafe { transfer::<false>(value, self.0, offset, size) });
    }
}

impl<T, const N: usize> Shared<[T; N]> {
    #[inline(always)]
    pub fn element(self, index: usize) -> Option<Shared<T>> {
        (index < N).then(|| Shared(self.0.cast::<T>().wrapping_add(index)))
    }
}

impl<const N: usize> Shared<[u8; N]> {
    /// Views an IP address as 32-bit words. The maps keep addresses aligned, and declare them as
    /// bytes only so that `bpftool` prints them readably.
    #[inline(always)]
    pub fn words<const WORDS: usize>(self) -> Shared<[u32; WORDS]> {
        const { assert!(N == WORDS * 4) };
        Shared(self.0.cast())
    }
}

impl Shared<u32> {
    /// Adds atomically, and then reads the value in a separate step. Linux 5.10 has no atomic
    /// fetch-and-add for BPF.
    #[inline(always)]
    pub fn add_then_read(self, amount: i64) -> u32 {
        // SAFETY: the entry stays mapped while the program runs.
        unsafe {
            core::arch::asm!("lock *(u32 *)({0} + 0) += {1}", in(reg) self.0, in(reg) amount)
        };
        self.get()
    }

    /// Tries to raise the value from 0 to 1, without the compare-and-swap that Linux 5.10 lacks. If
    /// two CPUs add at once, at most one of them reads 1, and a loser undoes its addition.
    #[inline(always)]
    pub fn try_claim(self) -> bool {
        self.get() == 0 && {
            let is_ours = self.add_then_read(1) == 1;
            if !is_ours {
                self.add_then_read(-1);
            }
            is_ours
        }
    }
}

impl Shared<u64> {
    #[inline(always)]
    #[expect(unexpected_cfgs, reason = "the agent's build script sets `bpf_target_arch`")]
    pub fn increment(self) {
        // A 32-bit kernel aligns the values of a hash map without preallocation to only four bytes,
        // and a 64-bit atomic instruction at such an address crashes it. So the halves are added to
        // separately there. Two CPUs that race just as the lower half wraps can get the carry
        // wrong.
        if cfg!(bpf_target_arch = "arm") {
            let lower = Shared(self.0.cast::<u32>());
            if lower.add_then_read(1) == 0 {
                Shared(lower.0.wrapping_add(1)).add_then_read(1);
            }
            return;
        }
        // SAFETY: the entry stays mapped while the program runs.
        unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) self.0, in(reg) 1_u64) };
    }
}

/// Copies a value while holding no more than one word of it in a register.
#[inline(always)]
pub(super) fn copy_by_words<T: Copy>(from: &T, to: &mut T) {
    Shared(core::ptr::from_ref(from).cast_mut()).copy_to(to);
}

/// Calls `visit` with the offset and size of each word of a `T`. A volatile access to the whole
/// struct would go through its arrays byte by byte.
#[inline(always)]
fn by_words<T>(mut visit: impl FnMut(usize, usize)) {
    for index in 0..size_of::<T>() / align_of::<T>() {
        visit(index * align_of::<T>(), align_of::<T>());
    }
}

/// Copies one word, with a volatile access on the map's side.
///
/// # Safety
/// Both pointers must be valid for `size` aligned bytes at `offset`.
#[inline(always)]
unsafe fn transfer<const FROM_MAP: bool>(
    from: *const impl Sized,
    to: *mut impl Sized,
    offset: usize,
    size: usize,
) {
    macro_rules! word {
        ($type:ty) => {{
            let from = from.wrapping_byte_add(offset).cast::<$type>();
            let to = to.wrapping_byte_add(offset).cast::<$type>();
            // SAFETY: the caller guarantees that both pointers are valid at this offset.
            unsafe {
                if FROM_MAP { to.write(from.read_volatile()) } else { to.write_volatile(*from) }
            }
        }};
    }
    match size {
        8 => word!(u64),
        4 => word!(u32),
        2 => word!(u16),
        _ => word!(u8),
    }
}

pub trait Entries<K, V> {
    fn lookup(&self, key: &K) -> Option<Shared<V>>;
}

macro_rules! impl_entries {
    ($($map:ident),+) => {$(
        impl<K, V, const N: usize, const F: usize> Entries<K, V> for $map<K, V, N, F> {
            #[inline(always)]
            fn lookup(&self, key: &K) -> Option<Shared<V>> {
                self.get_ptr_mut(key).map(Shared)
            }
        }
    )+};
}
impl_entries!(HashMap, LruHashMap);

impl<V, const N: usize, const F: usize> Entries<u32, V> for Array<V, N, F> {
    #[inline(always)]
    fn lookup(&self, index: &u32) -> Option<Shared<V>> {
        self.get_ptr_mut(*index).map(Shared)
    }
}

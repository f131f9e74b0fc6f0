//! Mends SCTP's CRC32c after a port changes, without reading the packet. No helper does this.

/// In reflected form: bit 31 is the constant term.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// `x` to the power of 8, 16, 32 and so on: the effect of 1, 2, 4 … further bytes.
pub const BYTE_POWERS: [u32; 16] = {
    let mut powers = [1 << 23; 16];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = multiply(powers[index - 1], powers[index - 1]);
        index += 1;
    }
    powers
};

/// The CRC is linear, so a change to the first four bytes, taken as a little-endian word, changes
/// it by that word times `x` to the power of the packet's bits.
///
/// `opaque` keeps the compiler from making branches, each of which doubles the verifier's work.
#[inline(always)]
pub fn crc_change(mut change: u32, length: u16, opaque: impl Fn(u32) -> u32) -> u32 {
    for (bit, power) in BYTE_POWERS.iter().enumerate() {
        let mut product = 0;
        let mut factor = change;
        for term in (0..32).rev() {
            product ^= factor & opaque(*power >> term & 1).wrapping_neg();
            factor = factor >> 1 ^ POLYNOMIAL & opaque(factor & 1).wrapping_neg();
        }
        change ^= (change ^ product) & opaque(u32::from(length) >> bit & 1).wrapping_neg();
    }
    change
}

const fn multiply(a: u32, mut b: u32) -> u32 {
    let (mut product, mut term) = (0, 32);
    while term > 0 {
        term -= 1;
        product ^= b * (a >> term & 1);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crc32c(bytes: impl Iterator<Item = u8>) -> u32 {
        let step = |crc: u32, _| (crc >> 1) ^ (POLYNOMIAL * (crc & 1));
        !bytes.fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), step))
    }

    #[test]
    fn the_change_matches_a_full_recomputation() {
        assert_eq!(crc32c(b"123456789".iter().copied()), 0xe306_9283);
        let (old, new) = ([1, 2, 0, 80], [200, 7, 31, 144]);
        for length in [12, 13, 64, 1480, 65_535] {
            let crc =
                |ports: [u8; 4]| crc32c(ports.into_iter().chain((4..length).map(|i| i as u8)));
            let change = u32::from_le_bytes(old) ^ u32::from_le_bytes(new);
            assert_eq!(crc(old) ^ crc_change(change, length, |bit| bit), crc(new), "{length}");
        }
    }
}

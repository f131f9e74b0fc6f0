//! Who may read the page's data. Loopback alone is no protection, since every user of the node,
//! every `hostNetwork` pod and every site in the operator's browser can send requests there.

use std::{fmt, net::IpAddr};

use http::{
    HeaderMap, HeaderValue, Response,
    header::{
        AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, REFERRER_POLICY,
        X_CONTENT_TYPE_OPTIONS,
    },
    uri::Authority,
};
use ring::rand::{SystemRandom, generate};
use subtle::ConstantTimeEq;

/// The page loads only its own files, cannot be framed, and cannot turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";
/// Crockford's base 32, which leaves out the letters that are mistaken for digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// A secret of 80 bits for one run of the command, in a form that can be typed on a phone.
///
/// The printed address has it after a `#`, which a browser sends to no server or proxy. The page
/// sends it in a header, and never in a cookie, which every other port of `localhost` would get
/// too.
pub struct Token(String);

impl Token {
    pub fn new() -> anyhow::Result<Self> {
        let random = generate::<[u8; 16]>(&SystemRandom::new());
        let random = random.map_err(|_| anyhow::anyhow!("the kernel gives no random bytes"))?;
        let letters = random.expose().map(|byte| ALPHABET[usize::from(byte) % ALPHABET.len()]);
        Ok(Self(Vec::from_iter(letters.chunks(4).map(String::from_utf8_lossy)).join("-")))
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(AUTHORIZATION).and_then(|v| v.as_bytes().strip_prefix(b"Bearer "));
        given.is_some_and(|given| given.ct_eq(self.0.as_bytes()).into())
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether the request names no host that another site could own and point here by DNS. That
/// prevents DNS rebinding. Any address and port will do, since a tunnel changes both.
pub fn has_a_literal_host(headers: &HeaderMap) -> bool {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

pub fn with_policies(mut response: Response<String>) -> Response<String> {
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(name: http::HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn only_the_whole_token_of_this_run_is_accepted() {
        let [token, other] = [(); 2].map(|()| Token::new().unwrap());
        let accepts = |value: &str| token.is_in(&header(AUTHORIZATION, value));
        assert!(accepts(&format!("Bearer {token}")) && !token.is_in(&HeaderMap::new()));
        for wrong in [&other.0, &token.0[..18], &format!("{token}0"), ""] {
            assert!(!accepts(&format!("Bearer {wrong}")), "{wrong}");
        }
    }

    #[test]
    fn a_host_is_localhost_or_an_address_at_any_port() {
        for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:10358", "10.0.0.11", "[::1]:1"] {
            assert!(has_a_literal_host(&header(HOST, host)), "{host}");
        }
        for host in ["", "example.com", "localhost.example.com:1", "127.0.0.1.example.com"] {
            assert!(!has_a_literal_host(&header(HOST, host)), "{host}");
        }
        assert!(!has_a_literal_host(&HeaderMap::new()));
    }
}

// Loads the Rust side, and passes bytes to it and back. `src/mailbox.rs` is the other half.

export const WASM = new URL("target/wasm32-unknown-unknown/release/digits_web.wasm", import.meta.url);

export async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} is missing (${response.status})`);
  return new Uint8Array(await response.arrayBuffer());
}

// Gives `call(name, bytes, ...numbers)`, which returns the function's answer or throws its error.
export async function start(url, report = () => {}) {
  const { exports } = (await WebAssembly.instantiate(await download(url), { page: { report } })).instance;
  // Memory moves when it grows, so a view of it is made anew each time.
  const mailbox = () => new Uint8Array(exports.memory.buffer, exports.mailbox_start() >>> 0, exports.mailbox_len());
  const message = () => new TextDecoder().decode(mailbox());
  return (name, bytes, ...numbers) => {
    exports.resize_mailbox(bytes.length);
    mailbox().set(bytes);
    try {
      if (exports[name](...numbers)) return mailbox().slice();
    } catch (trap) {
      throw new Error(message() || trap.message, { cause: trap });
    }
    throw new Error(message());
  };
}

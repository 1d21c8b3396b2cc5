// Moving files to and from the box. Bytes travel as base64.

import { TowlineError } from "./errors.js";

const UPLOAD_PIECE = 512 * 1024;
const UPLOAD_WINDOW = 4;

export async function upload(session, path, data, { signal, onProgress } = {}) {
  const binary = data instanceof Blob || data instanceof ArrayBuffer || ArrayBuffer.isView(data);
  if (!binary && typeof data !== "string") {
    throw new TypeError("upload() takes a string, a Blob, an ArrayBuffer or a typed array.");
  }
  const source = data instanceof Blob ? data : snapshot(data);
  const size = source.size ?? source.length;
  // With `size`, the gateway replaces the file only when the last piece has come.
  const whole = { path, size, id: Math.random().toString(36).slice(2) };
  const underway = [];
  let written;
  const finishOldest = async () => {
    written = await underway.shift();
    onProgress?.(written.size, size);
  };
  try {
    for (let offset = 0; offset === 0 || offset < size; offset += UPLOAD_PIECE) {
      const data = toBase64(await readPiece(source, offset, path));
      const piece = session.call("file:upload", { ...whole, data, offset }, { signal });
      piece.catch(() => {}); // it is awaited in its turn
      if (underway.push(piece) === UPLOAD_WINDOW) await finishOldest();
    }
    while (underway.length) await finishOldest();
  } catch (error) {
    session.call("file:upload", { ...whole, data: "", cancel: true }).catch(() => {});
    throw error;
  }
  return written;
}

/** A copy, so that the caller may reuse its buffer while the upload runs. */
function snapshot(data) {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (data instanceof ArrayBuffer) return new Uint8Array(data.slice(0));
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
}

async function readPiece(source, offset, path) {
  if (!(source instanceof Blob)) return source.subarray(offset, offset + UPLOAD_PIECE);
  try {
    return new Uint8Array(await source.slice(offset, offset + UPLOAD_PIECE).arrayBuffer());
  } catch (cause) {
    // Browsers and Node both refuse to read a file that has changed since it was chosen.
    const message = `The file to upload has changed or can't be read, so ${path} was left as it was.`;
    throw new TowlineError(message, { cause });
  }
}

export async function download(session, path, { signal, onProgress } = {}) {
  const pieces = [];
  let size = 0;
  const onEvent = ({ type, data }) => {
    if (type !== "chunk") return;
    pieces.push(fromBase64(data));
    size += pieces.at(-1).length;
    onProgress?.(size);
  };
  await session.call("file:download", { path }, { signal, onEvent });
  const bytes = new Uint8Array(size);
  pieces.reduce((offset, piece) => (bytes.set(piece, offset), offset + piece.length), 0);
  return bytes;
}

export function toBase64(bytes) {
  if (bytes.toBase64) return bytes.toBase64();
  if (globalThis.Buffer) {
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength).toString("base64");
  }
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) {
    binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  }
  return btoa(binary);
}

export function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  if (globalThis.Buffer) return Buffer.from(text, "base64");
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

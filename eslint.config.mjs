import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

/** Release 0.2.0 had these. Every other file is linted, so add nothing here. */
const UNLINTED = [
  "gateway/console/static/towline.js",
  "gateway/console/static/app/{activity,credential,dom,format,icons,link,main,notices,output}.js",
  "gateway/console/static/app/{overview,schema-form,session-list,share,sign-in,takeover}.js",
  "gateway/console/static/app/{workspace,xterm}.js",
  "gateway/console/static/app/panels/{browser,desktop,files,frames,screen,terminal,tools}.js",
  "**/browser/**/in_page/{display,names,roles,snapshot,tree}.js",
  "**/code_executor/**/runner.js",
];

const IN_BROWSER = ["gateway/console/static/**", "**/in_page/**"];

export default defineConfig([
  globalIgnores([".venv/", "**/vendor/", "clients/javascript/towline.js", ...UNLINTED]),
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" } },
  { files: IN_BROWSER, languageOptions: { globals: globals.browser } },
  // These are joined into one script before a page runs them.
  { files: ["**/in_page/**"], languageOptions: { sourceType: "script" } },
  { ignores: IN_BROWSER, languageOptions: { globals: globals.node } },
]);
